"""The tunnel, the firewall, discovery, DNS and BGP."""
