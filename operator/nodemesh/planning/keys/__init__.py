"""Rotating a cluster's authorities and its gossip key."""
