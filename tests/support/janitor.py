"""Makes sure that no lab outlives its tests."""

import os
import subprocess
import sys


def janitor(folder):
    """A context manager that takes the lab down on exit, and also if this process is killed."""
    command = ["sh", "-c", 'read _; exec "$0" -m nodemesh lab down', sys.executable]
    environment = os.environ | {"NODEMESH_LAB_DIR": str(folder)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
