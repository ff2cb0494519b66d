"""`sandbox-egress`: the gateway between sandboxes and the outside."""
