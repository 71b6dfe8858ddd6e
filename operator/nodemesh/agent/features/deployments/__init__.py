"""Running host deployments."""
