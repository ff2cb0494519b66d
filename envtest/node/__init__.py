"""A one-node cluster with real pods, inside private namespaces that have no route out."""
