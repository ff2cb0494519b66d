"""The REST client: credentials, then transport, then typed calls."""
