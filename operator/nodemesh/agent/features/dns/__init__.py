"""Running the name server, and pointing the host's resolver at it."""
