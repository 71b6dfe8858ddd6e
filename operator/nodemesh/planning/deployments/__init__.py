"""Running a host deployment on a few hosts at a time."""
