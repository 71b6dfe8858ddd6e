"""A validation error in a manifest, with its file, line, object and field."""

from typing import NamedTuple

from nodemesh.errors import one_line

# The keys and list positions that lead to a value.
FieldPath = tuple[str | int, ...]


class Fault(NamedTuple):
    file: str
    line: int | None
    message: str
    subject: str = ""  # The object, as `Node web-1`.
    field: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        parts = (place, self.subject, self.field, self.message)
        return ": ".join(one_line(part) for part in parts if part)


def dotted(path: FieldPath) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).removeprefix(".")
