"""Reads text files, and parses YAML into nodes."""

import codecs
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from nodemesh.compose.reading.nodes import Budget, ComposeError, Node
from nodemesh.manifests.faults import Fault

MAX_BYTES = 2**20
MAX_DEPTH = 50
STANDARD_INPUT = "-"

_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE_TAGS = ("!reset", "!override")
_INVISIBLE = {
    "\n\t": "indent with spaces, not tabs",
    "\xa0": "the file has a no-break space, which YAML does not take for a space",
}


def read_text(file: str) -> str:
    try:
        if file == STANDARD_INPUT:
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(file).open("rb") as stream:
                data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ComposeError(Fault(file, None, f"cannot be read: {error.strerror}")) from None
    if len(data) > MAX_BYTES:
        raise ComposeError(Fault(file, None, f"is larger than {MAX_BYTES >> 20} MiB; split it"))
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ComposeError(Fault(file, line, "is not UTF-8; save it as UTF-8 text")) from None
    if "\0" in text:
        raise ComposeError(Fault(file, None, "is not text; save it as UTF-8 text"))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _moved(node: Node, path: str, budget: Budget, depth: int) -> Node:
    """A copy of an anchored value, for the place where it is used."""
    _check_depth(node, depth)
    copy = node.holding(node.value, path)
    budget.spend(copy)
    if isinstance(node.value, list):
        entries = enumerate(node.value)
        copy.value = [_moved(item, f"{path}[{n}]", budget, depth + 1) for n, item in entries]
    elif isinstance(node.value, dict):
        items = node.value.items()
        copy.value = {
            key: _moved(item, _below(path, key), budget, depth + 1) for key, item in items
        }
    return copy


def _below(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _check_depth(node: Node, depth: int) -> None:
    if depth > MAX_DEPTH:
        message = f"is nested more than {MAX_DEPTH} levels deep"
        raise ComposeError(Fault(node.file, node.line, message))


class _Parser:
    """Works on libyaml's events, since PyYAML has no limits and takes `22:22` for a number."""

    def __init__(self, text: str, origin: Node, budget: Budget) -> None:
        self._next: Any = yaml.CBaseLoader(text.encode()).get_event
        self._origin, self._budget = origin, budget
        self._anchors: dict[str, Node] = {}

    def documents(self) -> Iterator[Node]:
        self._next()
        for _ in self._until(yaml.StreamEndEvent):
            yield self._node(self._next(), "", 1)
            self._next()

    def _until(self, end: type[yaml.Event]) -> Iterator[Any]:
        while not isinstance(event := self._next(), end):
            yield event

    def _node(self, event: Any, path: str, depth: int) -> Node:
        node = Node(None, self._origin.file, self._origin.folder, event.start_mark.line + 1, path)
        _check_depth(node, depth)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise node.error(f"*{event.anchor} needs the anchor &{event.anchor} above it")
            return _moved(self._anchors[event.anchor], path, self._budget, depth)
        if event.tag in _MERGE_TAGS:
            node.tag = event.tag
        elif event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise node.error(f"Compose knows no tag {event.tag}; if it is text, put it in quotes")
        if isinstance(event, yaml.MappingStartEvent):
            node.value = self._mapping(path, depth)
        elif isinstance(event, yaml.SequenceStartEvent):
            entries = enumerate(self._until(yaml.SequenceEndEvent))
            node.value = [self._node(entry, f"{path}[{n}]", depth + 1) for n, entry in entries]
        else:
            node.unquoted = not event.style and event.tag != "tag:yaml.org,2002:str"
            node.value = None if node.unquoted and event.value in _NULLS else event.value
        self._budget.spend(node)
        if event.anchor:
            node.anchored = True
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, path: str, depth: int) -> dict[str, Node]:
        """A key that is written out wins over a merged one, also if it stands above the `<<`."""
        merged: dict[str, Node] = {}
        written: dict[str, Node] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._node(event, path, depth + 1)
            if not isinstance(key.value, str):
                raise key.error("a key must be text; is this an unrendered template?")
            if key.value == "<<" and key.unquoted:
                sources = self._node(self._next(), path, depth)
                for source in sources.value if isinstance(sources.value, list) else [sources]:
                    if not isinstance(source.value, dict):
                        raise key.error("`<<` takes a mapping, or a list of mappings")
                    for name, item in source.value.items():
                        copy = _moved(item, _below(path, name), self._budget, depth + 1)
                        merged.setdefault(name, copy)
                continue
            value = self._node(self._next(), _below(path, key.value), depth + 1)
            value.line = key.line
            if (first := written.setdefault(key.value, value)) is not value:
                raise value.error(f"is already set on line {first.line}; keep one of the two")
        return merged | written


def documents(file: str, folder: Path, budget: Budget) -> list[Node]:
    text = read_text(file)
    origin = Node(None, "<stdin>" if file == STANDARD_INPUT else file, folder)
    try:
        return [found for found in _Parser(text, origin, budget).documents() if found]
    except yaml.MarkedYAMLError as error:
        origin.line = error.problem_mark.line + 1 if error.problem_mark else None
        hints = "".join(f"; {hint}" for chars, hint in _INVISIBLE.items() if chars in text)
        cause = f"{error.problem} {error.context or ''}".strip()
        raise origin.error(f"is not YAML: {cause}{hints}") from None
    except yaml.reader.ReaderError as error:
        origin.line = text.encode().count(b"\n", 0, error.position) + 1
        raise origin.error(f"is not YAML: {error.reason}") from None
    except UnicodeDecodeError:
        raise origin.error("is not YAML: a tag is not UTF-8") from None
