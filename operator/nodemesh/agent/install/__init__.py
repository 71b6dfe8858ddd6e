"""Putting the agent and its engines on a host, and taking them off."""
