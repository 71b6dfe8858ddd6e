"""The mesh's nftables table, forwarding, and the host's other firewalls."""
