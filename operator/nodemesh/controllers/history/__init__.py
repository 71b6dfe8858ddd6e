"""Recording what happened, off the path of every plan."""
