"""The tunnel, and the path to each peer."""
