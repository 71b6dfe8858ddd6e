"""Reconciling NodeServices."""
