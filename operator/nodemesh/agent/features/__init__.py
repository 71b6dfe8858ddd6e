"""What the agent manages on a host. Each feature has one step or more."""
