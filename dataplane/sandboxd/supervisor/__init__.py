"""Sees each program that starts and each connection that is tried, by seccomp notification."""
