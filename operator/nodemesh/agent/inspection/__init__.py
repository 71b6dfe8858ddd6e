"""What users ask about running workloads: commands inside them, their usage, and old logs."""
