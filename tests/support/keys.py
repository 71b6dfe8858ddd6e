"""A cluster's keys: asking for their rotation, waiting for its stages, and trying old ones."""

import base64
import json
import secrets
import shutil

from tests.support.waiting import eventually

KEYS = ("workloads", "quorum-peers", "quorum-clients", "gossip")
# The shortest waits. Programs in tests read their certificates for each connection.
QUICK = {"overlap": "2s", "retireAfter": "1s"}


def ask_to_rotate(team, key=None):
    name = f"nodemesh.io/rotate-{f'{key}-' if key else ''}key-requested-at"
    team.patch("nodeclusters", "mesh", {"metadata": {"annotations": {name: secrets.token_hex(4)}}})


def wait_key(team, key, generation, stage="Stable", waiting_for=None, queued=None, timeout=90):
    def check():
        status = team.cluster()["keys"][key]
        seen = [status.get(field) for field in ("generation", "stage", "waitingFor", "queued")]
        assert seen == [generation, stage, waiting_for, queued], status
        return status

    return eventually(check, timeout)


def keyring_name(team):
    return f"keyring.{team.list('nodes')[0]['status']['meshID']}"


def stored_keyring(team):
    secret = team.kube.call("GET", "secrets", "nodemesh-system", keyring_name(team))
    return json.loads(base64.b64decode(secret["data"]["keyring.json"]))


def gossip_key(team):
    return stored_keyring(team)["keys"]["gossip"]["newest"]["key"]


def gossip_admits(machine, key):
    """Whether a second Serf on this host, which has only this key, can join the host's own."""
    name, address = secrets.token_hex(4), machine.mesh_address
    options = (f"-node={name}", f"-bind={address}:27946", "-rpc-addr=127.0.0.1:27373")
    visitor = machine.spawn(
        "serf", "agent", *options, f"-encrypt={key}", f"-join={address}:17946", "-log-level=warn"
    )

    def outcome():
        log = visitor.log.read_text()
        assert "Join completed" in log or "No installed keys could decrypt" in log, log
        return log

    try:
        return "Join completed" in eventually(outcome)
    finally:
        visitor.stop()


def trust_present_authorities(user):
    """Give the copies of certificates on this host its own `ca.crt`, so only servers can refuse."""
    for copy in user.etc.glob("copies-*/*/ca.crt"):
        shutil.copy(user.state / "certificates" / copy.parent.name / "ca.crt", copy)
