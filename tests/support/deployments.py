"""HostDeployments whose commands note on the host what they did."""

from tests.support.programs import EVERYONE
from tests.support.waiting import eventually

DISK = "/var/lib/nodemesh"
NOTE = f'echo "$NODEMESH_REVISION" >> {DISK}/applied'


def sh(script):
    return ["/bin/sh", "-c", script]


def deploy(team, name="release", **spec):
    team.create(
        "HostDeployment", name, {"cluster": "mesh", "selector": EVERYONE, "revision": "1", **spec}
    )


def edit(team, name="release", **spec):
    team.patch("hostdeployments", name, {"spec": spec})


def noted(machine, file="applied"):
    path = machine.state / file
    return path.read_text().split() if path.exists() else []


def wait_ready(team, name, reason, text=""):
    def check():
        ready = team.condition("hostdeployments", name, "Ready")
        assert ready
        assert (ready["reason"], text in ready["message"]) == (reason, True), ready
        return True

    eventually(check)
