"""Writes manifests as YAML that reads the same to kubectl, to YAML 1.1 and to YAML 1.2."""

import re
from typing import Any

import yaml

from nodemesh.manifests import scalars

_WIDTH = 100
# YAML 1.1 takes these for line breaks, and YAML 1.2 does not.
_BREAKS = re.compile("[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    """PyYAML quotes `no` and `22:22` by itself, but not `y`, `1e3` or `0o17`."""
    mistakable = _BREAKS.search(text) or not isinstance(scalars.resolve(text), str)
    style = '"' if mistakable else "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def _fold(node: yaml.Node, depth: int) -> None:
    """Put each short list or mapping of plain values on one line."""
    if not isinstance(node, yaml.CollectionNode):
        return
    mapping = isinstance(node, yaml.MappingNode)
    children = [part for entry in node.value for part in (entry if mapping else [entry])]
    for child in children:
        _fold(child, depth + 1)
    simple = all(isinstance(child, yaml.ScalarNode) and child.style != "|" for child in children)
    short = simple and sum(len(child.value) + 2 for child in children) < _WIDTH - 20
    node.flow_style = short and depth > 1


def dump(value: object, *, one_line: bool = False, depth: int = 0) -> str:
    """`depth` is how deep in a manifest the value lies."""
    node = _Dumper(None, sort_keys=False).represent_data(value)  # type: ignore[arg-type]
    _fold(node, depth)
    if one_line and isinstance(node, yaml.CollectionNode):
        node.flow_style = True
    text: str = yaml.serialize(node, Dumper=_Dumper, allow_unicode=True, width=2**30)
    return text.removesuffix("...\n") if text.endswith("\n...\n") else text
