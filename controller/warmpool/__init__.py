"""SandboxWarmPool: keeps a number of unclaimed Sandboxes started."""
