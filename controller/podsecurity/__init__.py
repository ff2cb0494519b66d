"""Pure functions that put a pod under a SandboxPolicy, and check that it is."""
