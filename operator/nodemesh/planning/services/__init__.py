"""Where instances run, how they are replaced, and how they are reached."""
