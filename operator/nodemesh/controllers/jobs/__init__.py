"""Reconciling NodeJobs."""
