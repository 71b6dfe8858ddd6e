"""What a change would do, and what the firewall would do to a connection."""
