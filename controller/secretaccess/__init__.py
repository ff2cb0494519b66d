"""Lets the egress gateway read Secrets in the namespaces that use credentials, and no others."""
