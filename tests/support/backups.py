"""A small backup, and the objects that it is made of."""

import json
from datetime import UTC, datetime

from nodemesh.kube.backup import archive
from nodemesh.kube.backup.archive import Backup


def secret(name, content="old", kind="kubernetes.io/tls"):
    return {"metadata": {"name": name}, "type": kind, "data": {"key": content}}


def record(table, name, **content):
    text = json.dumps({"namespace": "team", "name": name, "record": content})
    metadata = {"name": f"{table}.team.{name}.0", "labels": {"nodemesh.io/record": table}}
    return {"metadata": metadata, "data": {"record.json": text}}


BACKUP = Backup(
    archive.FORMAT_VERSION,
    "0.1.0",
    datetime(2026, 3, 1, 2, 30, tzinfo=UTC),
    secret("nodemesh-authority", "private words"),
    records=(record("cluster", "prod"),),
)
