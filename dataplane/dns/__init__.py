"""`sandbox-dns`: resolves the names of a sandbox's peers, where the cluster's DNS is closed."""
