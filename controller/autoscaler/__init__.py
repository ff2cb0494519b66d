"""Sets the `replicas` of pools that ask for it, from their recent claims."""
