"""What a SandboxPolicy means for a pod, shared by the reconcilers."""
