"""The host's identity, and its connection to the gateway."""
