"""Carrying out the quorum's planned steps."""
