"""What the router, the egress gateway and the name server share."""
