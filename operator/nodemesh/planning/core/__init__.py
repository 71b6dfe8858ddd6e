"""What every feature builds on: members, addresses, records, views and attempts."""
