"""Every stable built-in kind of Kubernetes 1.34, whole, in a module for each group and version."""
