"""The names that sandboxd shares with our other programs. It loads no sandbox kind."""

TRANSPARENT_PROXY_VARIABLE = "SANDBOX_TRANSPARENT_PROXY"
LOCAL_NAME_SERVER = "127.0.0.53"  # where that serves names
JAVA_TRUST_STORE = "/etc/sandbox-egress/truststore.p12"
# On a request, percent-encoded: how the sandbox last lost its processes.
RESTART_HEADER = "x-sandbox-restart"
TIMEOUT_HEADER = "x-sandbox-timeout"  # the seconds for which the caller waits
OLDEST_LANDLOCK = 3  # before that version, a read-only file could still be truncated
