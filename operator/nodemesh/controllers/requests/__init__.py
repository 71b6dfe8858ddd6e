"""Answering NodeRequests, with one module for each action."""
