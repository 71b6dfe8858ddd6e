"""Reads manifest files, and validates them as kubectl, the API server and the operator would."""
