"""SandboxTemplate: keeps its NetworkPolicy, for as long as anything made from it exists."""
