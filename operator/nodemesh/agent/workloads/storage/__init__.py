"""A workload's volumes and mounted files."""
