"""How Podman runs a container, and crun a program of the host."""
