"""Reconciling HostDeployments."""
