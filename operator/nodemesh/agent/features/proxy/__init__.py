"""Caddy, as ingress and as the mutual TLS proxy."""
