"""A workload's cgroup, namespaces and names."""
