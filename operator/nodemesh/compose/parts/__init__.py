"""Each module carries one group of the keys of a service over to its spec."""
