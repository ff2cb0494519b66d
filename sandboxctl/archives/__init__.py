"""Archives, as a person asks for them, lists them and restores them."""
