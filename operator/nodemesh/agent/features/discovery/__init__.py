"""Gossip about which peers and instances are alive."""
