"""SandboxPolicy: keeps its NetworkPolicy as it says."""
