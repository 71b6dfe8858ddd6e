"""Published ports on an ingress node, and its connections to hosts that have died."""
