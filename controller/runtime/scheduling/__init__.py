"""Priorities, write limits and deferral."""
