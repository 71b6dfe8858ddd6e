"""Reconciling Nodes through their agents."""
