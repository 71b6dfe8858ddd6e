"""Founding the quorum, and changing its members one at a time."""
