"""Keeping the record of the disruption budget."""
