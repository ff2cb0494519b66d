"""The router: one address that leads to every sandbox."""
