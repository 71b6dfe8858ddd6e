"""A host's examination of itself."""
