"""Where the official SDKs expect each API."""

SANDBOXD_HTTP = 8888
SANDBOXD_REST = 8080
SANDBOXD_GRPC = 9090

ROUTER = 8080
API = 8082

# Of the router and of the egress gateway
PROBES = 8081
METRICS = 9090

# What sandboxd responds to a CONNECT. It is fixed, so that the router reads no byte past it.
TUNNEL_OPENED = b"HTTP/1.1 200 Connected\r\n\r\n"
