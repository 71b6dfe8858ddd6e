"""The one disruption budget: whether a cluster can spare a host, and who has taken which."""
