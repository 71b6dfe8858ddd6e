"""Compose's notations for numbers, durations, sizes and command lines."""

import re
import string
from decimal import Decimal
from math import ceil

import durationpy

from nodemesh.compose.reading.nodes import Node, Notes

_DECIMAL = r"[0-9]{1,18}(?:\.[0-9]{0,9})?|\.[0-9]{1,9}"
_DURATION = re.compile(rf"0|(?:(?:{_DECIMAL})(?:ns|us|µs|ms|s|m|h)){{1,8}}")
_SIZE = re.compile(rf"({_DECIMAL}) ?(?:([kmgt])i?)?b?", re.IGNORECASE)
_PIECE = r"""'[^']*+'|"(?:\\.|[^"\\])*+"|\\.|`[^`]*+`|\$\([^()]*+\)|[^ \t\r\n'"\\;&|<>]"""
# The number in `2>` is no word.
_WORD = re.compile(rf"[ \t\r\n]*+(?![0-9]++>)((?:{_PIECE})++)", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t"}


def integer(node: Node) -> int:
    if not re.fullmatch("-?[0-9]{1,18}", node.text):
        raise node.error("must be a whole number")
    return int(node.text)


def seconds(node: Node) -> float:
    try:
        if _DURATION.fullmatch(node.text):
            return float(durationpy.from_str(node.text).total_seconds())
    except (ValueError, OverflowError):
        pass
    raise node.error("must be a duration with a unit, such as 10s or 1m30s")


def size(node: Node) -> int:
    """In bytes. Compose's units are powers of 1024, and -1 stands for no limit."""
    if node.text == "-1":
        return 0
    if not (found := _SIZE.fullmatch(node.text)):
        raise node.error("must be a size such as 512m or 2g")
    return ceil(Decimal(found[1]) * Decimal(1024) ** " kmgt".index((found[2] or " ").lower()))


def millicores(node: Node) -> int:
    if not re.fullmatch(_DECIMAL, node.text):
        raise node.error("must be a number of cores, such as 0.5")
    return ceil(Decimal(node.text) * 1000)


def _unquoted(piece: re.Match[str]) -> str:
    text = piece[0]
    if text[0] == "'":
        return text[1:-1]
    inner = text[1:-1] if text[0] == '"' else text
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), inner, flags=re.DOTALL)


def words(node: Node, notes: Notes) -> list[str] | None:
    """A command. Compose splits a string by itself, and no shell reads it.

    `shlex` would give other words: Compose stops at `&&` and the like, keeps `$(...)` whole, and
    reads backslash escapes also between double quotes.
    """
    if not isinstance(node.value, str):
        return [entry.text for entry in node.entries()] if node else None
    found, position = [], 0
    while word := _WORD.match(node.value, position):
        found.append(re.sub(_PIECE, _unquoted, word[1], flags=re.DOTALL))
        position = word.end()
    rest = node.value[position:].strip().lstrip(string.digits)
    if rest and rest[0] not in ";&|<>":
        raise node.error("has a quote that is not closed, or ends in a backslash")
    if rest:
        advice = "to run all of it, write `sh -c '...'`"
        notes.add(node, f"ends at its first `{rest[0]}`, as it does in Compose; {advice}")
    return found
