"""Admission and conversion webhooks: the API server calls these before it stores an object."""
