"""The names and the encoding of the generated documents."""

import gzip
import json
from typing import Any

CONFIG_FILE = "cluster-config.json"
ETCDCTL_FILE = "etcdctl.env"
STATE_KEY = "/nodemesh/state"
# A ConfigMap holds 1 MiB, and etcd takes 1.5 MiB in one request.
_MAX_UNCOMPRESSED = 700_000


def as_text(document: dict[str, Any]) -> str:
    return json.dumps(document, sort_keys=True, separators=(",", ":")) + "\n"


def compress_if_large(state: str) -> tuple[str, bytes]:
    """Return the suffix for the state's key, which is `.gz` or empty, and the bytes to store."""
    data = state.encode()
    return (".gz", gzip.compress(data, mtime=0)) if len(data) > _MAX_UNCOMPRESSED else ("", data)
