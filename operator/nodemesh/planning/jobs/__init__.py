"""NodeJobs: where each runs, which runs it owes, and its status."""
