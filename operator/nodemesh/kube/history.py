"""The ConfigMap `nodemesh-history`, which holds a namespace's history."""

import base64
import gzip
import io
import zlib
from collections.abc import Sequence

from nodemesh.api.base import Key
from nodemesh.errors import NodemeshError
from nodemesh.kube.client import Body
from nodemesh.kube.state import STATE_LABEL
from nodemesh.planning.history.entries import Entry, bounded
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value

FORMAT_VERSION = 1
_FILE = "history.json.gz"
_MAX_BYTES = 2**20  # Above all that is kept. A team can write the ConfigMap too.


class _Stored(Value):
    version: int
    entries: list[Entry]


def location(namespace: str) -> Key:
    return Key(namespace, "nodemesh-history")


def entries_of(body: Body) -> list[Entry]:
    key = location(body["metadata"]["namespace"])
    if STATE_LABEL not in body["metadata"].get("labels", {}):
        raise NodemeshError(f"the ConfigMap {key} is not nodemesh's; rename it")
    packed = base64.b64decode(body.get("binaryData", {}).get(_FILE, ""))
    try:
        text = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(_MAX_BYTES)
        return codec.decode_stored(text, _Stored, FORMAT_VERSION).entries
    except codec.NewerFormatError as error:
        raise NodemeshError(f"cannot read the ConfigMap {key}: {error}") from None
    except (codec.MalformedError, OSError, EOFError, zlib.error) as error:
        raise NodemeshError(
            f"the ConfigMap {key} is damaged ({error}); delete it to start a new history"
        ) from None


def extended(key: Key, body: Body | None, new: Sequence[Entry]) -> Body:
    """The ConfigMap with these entries added. One that cannot be read is never replaced."""
    stored = _Stored(FORMAT_VERSION, bounded([*(entries_of(body) if body else ()), *new]))
    packed = gzip.compress(codec.encode(stored), compresslevel=6)
    # In a team's namespace, the operator may write only ConfigMaps that have this label.
    metadata = body["metadata"] if body else {**key._asdict(), "labels": {STATE_LABEL: ""}}
    return {"metadata": metadata, "binaryData": {_FILE: base64.b64encode(packed).decode()}}
