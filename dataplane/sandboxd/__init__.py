"""The runtime inside a sandbox. It imports nothing of Kubernetes, so that it starts fast."""
