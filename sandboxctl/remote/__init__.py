"""Reach into a sandbox, through the router."""
