"""The operator for the kind CronJob."""
