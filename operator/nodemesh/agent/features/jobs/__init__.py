"""Running NodeJobs, and services' `beforeRollout`."""
