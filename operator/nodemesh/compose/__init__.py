"""Turns a Compose project into manifests, and names what it cannot carry over."""
