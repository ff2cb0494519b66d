"""The E2B API: E2B's control calls as claims, forks and snapshots, and its way to sandboxes."""
