"""What a sandbox did, from the logs of the router and the gateway."""
