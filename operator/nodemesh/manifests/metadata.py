"""Kubernetes' own rules for an object's metadata, which no CRD states."""

import re
from collections.abc import Iterator
from typing import Any

from nodemesh.api.base import Resource
from nodemesh.api.crds import Schema
from nodemesh.api.values import ENDS, LABEL
from nodemesh.manifests.faults import FieldPath

_TEXT = {"type": "string"}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}
# `kubectl get -o yaml` also prints these fields, so they are accepted and ignored.
_IGNORED = (
    "creationTimestamp deletionGracePeriodSeconds deletionTimestamp finalizers generateName "
    "generation managedFields ownerReferences resourceVersion selfLink uid"
)
SCHEMA: Schema = {
    "type": "object",
    "properties": {"name": _TEXT, "namespace": _TEXT, "labels": _TEXTS, "annotations": _TEXTS}
    | {name: {} for name in _IGNORED.split()},
}

_DOMAIN = rf"{LABEL}(\.{LABEL})*"
_WORD = "[a-zA-Z0-9]([-a-zA-Z0-9_.]{0,61}[a-zA-Z0-9])?"
_KEY = re.compile(f"((?=[^/]{{1,253}}/){_DOMAIN}/)?{_WORD}")
_WORD_RULE = f"up to 63 letters, digits, '-', '_' and '.', {ENDS}"
_MAX_ANNOTATIONS = 256 * 1024


def _name(field: str, name: str, *, dotted: bool) -> Iterator[tuple[FieldPath, str]]:
    if len(name) > 63 or not re.fullmatch(_DOMAIN if dotted else LABEL, name):
        marks = ", '-' and '.'" if dotted else " and '-'"
        yield ("metadata", field), f"must be up to 63 lower-case letters, digits{marks}, {ENDS}"


def faults(metadata: dict[str, Any], kind: type[Resource]) -> Iterator[tuple[FieldPath, str]]:
    if "name" in metadata:
        yield from _name("name", metadata["name"], dotted=kind.dotted_names)
    else:
        yield ("metadata", "name"), "is required"
    if metadata.get("namespace"):
        yield from _name("namespace", metadata["namespace"], dotted=False)
    bad_key = f"the key must be {_WORD_RULE}, after an optional DOMAIN/"
    for key, value in metadata.get("labels", {}).items():
        if not _KEY.fullmatch(key):
            yield ("metadata", "labels", key), bad_key
        elif value and not re.fullmatch(_WORD, value):
            yield ("metadata", "labels", key), f"must be {_WORD_RULE}"
    annotations = metadata.get("annotations", {})
    for key in annotations:
        if not _KEY.fullmatch(key.lower()):
            yield ("metadata", "annotations", key), bad_key
    text = "".join(key + value for key, value in annotations.items())
    if len(text.encode(errors="replace")) > _MAX_ANNOTATIONS:
        yield ("metadata", "annotations"), "must be at most 256 KiB in all"
