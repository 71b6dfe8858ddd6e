"""`nodemesh backup` and `nodemesh restore`: what Git does not hold."""
