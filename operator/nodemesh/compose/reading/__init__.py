"""Reads a Compose project as Compose does, and keeps the file and line of every value."""
