"""Running and checking this node's service instances."""
