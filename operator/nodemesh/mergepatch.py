"""JSON merge patches (RFC 7386), used for the deltas sent to agents and for status writes.

A null in a patch removes its key, so documents themselves hold no nulls.
"""

from typing import Any

Document = dict[str, Any]


def diff(old: Document, new: Document) -> Document:
    """Return the smallest patch that turns `old` into `new`."""
    patch: Document = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        before = old.get(key)
        if before != value:
            nested = isinstance(before, dict) and isinstance(value, dict)
            patch[key] = diff(old[key], value) if nested else value
    return patch


def apply(old: Document, patch: Document) -> Document:
    """Return `old` with `patch` applied. Neither is changed."""
    new = dict(old)
    for key, value in patch.items():
        if value is None:
            new.pop(key, None)
        elif isinstance(value, dict):
            before = old.get(key)
            new[key] = apply(before if isinstance(before, dict) else {}, value)
        else:
            new[key] = value
    return new
