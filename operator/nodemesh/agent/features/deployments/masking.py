"""Hides the values of Secrets in what a command printed."""

import base64
from collections.abc import Iterable, Iterator
from itertools import groupby
from urllib.parse import quote

# Output wraps, quotes and shortens values, so any piece of one that is this long is hidden.
PIECE = 6
_MASK = "***"


def _spellings(secret: str) -> Iterator[str]:
    """As it is, as in a URL, and as in base64 after any text, such as a user's name."""
    yield secret
    yield quote(secret, safe="")
    for offset in range(3):
        yield base64.b64encode(secret.encode()[offset:]).decode()


def masked_end(output: str, secrets: Iterable[str], length: int) -> str:
    """The last `length` characters. Give it `PIECE` more, in case a value begins there."""
    values = {secret.strip() for secret in secrets} - {""}
    known = "\0".join(spelling for value in values for spelling in _spellings(value))
    sizes = {min(len(value), PIECE) for value in values}
    hidden: set[int] = set()
    for start in range(len(output)):
        for size in sizes | {PIECE}:
            piece = output[start : start + size]
            if piece in values or (len(piece) == PIECE and piece in known):
                hidden.update(range(start, start + size))
    shown = range(len(output))[-length:]
    return "".join(
        _MASK if is_hidden else "".join(output[index] for index in run)
        for is_hidden, run in groupby(shown, hidden.__contains__)
    )
