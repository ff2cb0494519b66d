"""Whether the cluster enforces NetworkPolicy at all."""
