"""SandboxClaim: binds each claim to exactly one Sandbox, warm if it can."""
