"""Following the operator's release.

The running agent fetches it (`upgrader`), and starts a service that runs its own code (`guard`).
That switches to the new agent, and back if the new one does not pass its trial (`trial`).
"""
