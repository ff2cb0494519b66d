"""Sandbox: one Pod, its PVCs and its Service."""
