"""Canaries, key rotation, and the access that a cluster has taken away."""
