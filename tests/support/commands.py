"""Runs a program to its end."""

import subprocess

from tests.support.waiting import SLOWDOWN


def execute(command, *, stdin=None, check=True, timeout=240 * SLOWDOWN, **options):
    """Capture its output as text. With `check`, a failure fails the test and shows that output."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, input=stdin, capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0 or not check, f"{words}: {done.stdout}{done.stderr}"
    return done
