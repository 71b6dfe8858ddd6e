"""HostDeployments whose commands note on the host what they did."""

from tests.support.programs import EVERYONE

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
