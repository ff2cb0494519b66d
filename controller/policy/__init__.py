"""The SandboxPolicy reconciler, and the keeper of its NetworkPolicy."""
