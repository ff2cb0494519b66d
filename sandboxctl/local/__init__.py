"""The whole product on a local cluster."""
