"""The kernel, programs, daemons and the init system, as the features use them."""
