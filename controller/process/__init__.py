"""What every program shares: flags, logs, health and metrics endpoints, and start-up checks."""
