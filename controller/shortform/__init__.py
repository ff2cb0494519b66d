"""The reconciler of the short form."""
