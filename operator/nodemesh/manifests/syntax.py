"""Parses YAML and JSON into documents, with limits on size, nesting and aliases."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from nodemesh.manifests import scalars
from nodemesh.manifests.faults import Fault

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 100
MAX_ALIASED_BYTES = 8 * 2**20  # The most that all the aliases of one file may expand to.
_BYTES_PER_VALUE = 8

_SEPARATOR = re.compile(r"^---[ \t\r]*(?:#.*)?$", re.MULTILINE)
_SPACE = re.compile(r"\s*")
_TYPED = {f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float", "null")}
# As in a schedule or a wildcard host.
_UNQUOTED = re.compile(r"([-:,] +|\[ *)[*@]")
_INVISIBLE = {
    "\n\t": "indent with spaces, not tabs",
    "\xa0": "the document has a no-break space, which YAML does not take for a space",
}
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


class Map(dict[str, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


@dataclass(frozen=True)
class Document:
    file: str
    line: int
    value: Any


class _UnreadableError(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


class _Yaml:
    """Builds values from libyaml's events. PyYAML has no limits, and reads scalars differently."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._size = 0
        self._aliased = 0

    def read(self, text: str, first_line: int) -> Iterator[Document | Fault]:
        self._next: Callable[[], Any] = yaml.CBaseLoader(text.encode()).get_event
        self._first_line = first_line
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._repeated: list[Fault] = []
        try:
            self._next()
            if isinstance(self._next(), yaml.StreamEndEvent):
                return
            start = self._next()
            value = self._value(start, 1)
            self._next()
            if not isinstance(rest := self._next(), yaml.StreamEndEvent):
                message = "`---` must stand on a line of its own, which ends in LF or CRLF"
                raise _UnreadableError(self._line(rest), message)
        except _UnreadableError as error:
            yield Fault(self._file, error.line, error.message)
        except yaml.MarkedYAMLError as error:
            line = first_line + (error.problem_mark.line if error.problem_mark else 0)
            hints = "".join(f"; {hint}" for chars, hint in _INVISIBLE.items() if chars in text)
            if _UNQUOTED.search("".join(text.split("\n")[line - first_line :][:1])):
                hints += "; put a value that starts with * or @ in quotes"
            cause = f"{error.problem} {error.context or ''}".strip()
            yield Fault(self._file, line, f"is not YAML: {cause}{hints}")
        except yaml.reader.ReaderError as error:
            line = first_line + text.encode().count(b"\n", 0, error.position)
            yield Fault(self._file, line, f"is not YAML: {error.reason}; save it as UTF-8 text")
        except UnicodeDecodeError:
            yield Fault(self._file, first_line, "is not YAML: a tag is not UTF-8")
        else:
            yield from self._repeated
            yield Document(self._file, self._line(start), value)

    def _line(self, event: Any) -> int:
        return self._first_line + int(event.start_mark.line)

    def _value(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _UnreadableError(self._line(event), _TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        before = self._size
        value: Any = getattr(event, "value", "")
        self._size += _BYTES_PER_VALUE + len(value)
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        elif event.tag in _TYPED or not (event.tag or event.style):
            value = scalars.resolve(event.value)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value

    def _until(self, end: type[yaml.Event]) -> Iterator[Any]:
        while not isinstance(event := self._next(), end):
            yield event

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            message = f"*{event.anchor} needs the anchor &{event.anchor} earlier in its document"
            raise _UnreadableError(self._line(event), message)
        value, size = self._anchors[event.anchor]
        self._size += size
        self._aliased += size
        if self._aliased > MAX_ALIASED_BYTES:
            message = f"aliases expand to more than {MAX_ALIASED_BYTES >> 20} MiB in this file"
            raise _UnreadableError(self._line(event), message)
        return value

    def _mapping(self, depth: int) -> Map:
        entries, written = Map(), set()
        for event in self._until(yaml.MappingEndEvent):
            line = self._line(event)
            key, value = self._value(event, depth + 1), self._value(self._next(), depth + 1)
            if key is None or isinstance(key, list | dict):
                raise _UnreadableError(line, "a key must be text; is this an unrendered template?")
            if key == "<<" and not getattr(event, "style", None):
                _merge(entries, value, line)
                continue
            key = key if isinstance(key, str) else json.dumps(key)
            if key in written:
                message = f"{key} is already set on line {entries.lines[key]}, which would be lost"
                self._repeated.append(Fault(self._file, line, message))
            written.add(key)
            entries[key], entries.lines[key] = value, line
        return entries


def _merge(entries: Map, sources: Any, line: int) -> None:
    """As in kubectl, what is merged also replaces the keys that stand above the `<<`."""
    for source in reversed(sources) if isinstance(sources, list) else [sources]:
        if not isinstance(source, Map):
            raise _UnreadableError(line, "`<<` takes a mapping, or a list of mappings")
        entries.update(source)
        entries.lines.update(source.lines)


def _yaml_documents(file: str, text: str) -> Iterator[Document | Fault]:
    """Parse each document alone, as kubectl does, so that a broken one hides no other."""
    reader, line = _Yaml(file), 1
    for part in _SEPARATOR.split(text):
        if part and not part.isspace():
            yield from reader.read(part, line)
        line += part.count("\n")


def _json_documents(file: str, text: str) -> Iterator[Document]:
    decoder = json.JSONDecoder(parse_float=scalars.number, parse_int=scalars.number)
    line, counted, position = 1, 0, 0
    while (space := _SPACE.match(text, position)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        value, position = decoder.raw_decode(text, start)
        yield Document(file, line, value)


def documents(file: str, data: bytes) -> list[Document | Fault]:
    if len(data) > MAX_BYTES:
        return [Fault(file, None, f"is larger than {MAX_BYTES >> 20} MiB; split it")]
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    if text.lstrip().startswith("{"):
        try:
            return list(_json_documents(file, text))
        except RecursionError:
            return [Fault(file, None, _TOO_DEEP)]
        except json.JSONDecodeError:
            pass  # YAML may begin with a brace too.
    return list(_yaml_documents(file, text))
