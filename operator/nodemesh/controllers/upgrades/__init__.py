"""The rollout of the operator's release to the agents."""
