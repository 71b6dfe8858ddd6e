"""Reconciling NodeClusters."""
