"""What every program shares: flags, the entry point, logs, endpoints, metrics and start-up checks.

`flags` and `program` load nothing of Kubernetes, because sandboxd and the archiver use them too.
"""
