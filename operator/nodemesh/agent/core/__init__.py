"""Applying a revision, proving it, storing it and repairing drift."""
