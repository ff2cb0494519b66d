"""SandboxTemplate: keeps its NetworkPolicy as it says."""
