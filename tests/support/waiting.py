"""Waiting on conditions."""

import os
import time

# Software emulation slows everything, so `make test-kernel` stretches every deadline.
SLOWDOWN = float(os.environ.get("NODEMESH_TEST_SLOWDOWN", "1"))


def eventually(check, timeout=45):
    """Poll `check` until its result is true. An AssertionError or LookupError counts as false."""
    deadline = time.monotonic() + timeout * SLOWDOWN
    while True:
        late = time.monotonic() > deadline
        try:
            if result := check():
                return result
        except (AssertionError, LookupError):
            if late:
                raise
        assert not late, f"still {result!r} after {timeout * SLOWDOWN:g} s"
        time.sleep(0.05)


def throughout(check, seconds):
    """Assert that something stays true for a while, where there is no event to wait for."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert check()
        time.sleep(0.1)
