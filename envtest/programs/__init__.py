"""Fetch the programs that a cluster needs into the user's cache. Nothing is installed globally."""
