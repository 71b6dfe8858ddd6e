"""The messages and documents that the gateway and the agent exchange.

Both sides ignore fields that they do not know. A change that an older agent must not ignore
needs a new capability version.
"""
