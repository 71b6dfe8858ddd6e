"""The next step for each service: where it runs, and what starts and stops."""
