"""Run a controller's workloads under every fault, and check what happened."""
