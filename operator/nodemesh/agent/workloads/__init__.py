"""What instances and jobs are made of: a process, its image and its mounts."""
