"""Adds firewall rules to a user's own NodeCluster file, and leaves the rest of its text alone."""

import json
import re
import textwrap
from pathlib import Path

import yaml

from nodemesh.api.cluster import NodeCluster, NodeClusterSpec
from nodemesh.compose import output
from nodemesh.compose.service import Json
from nodemesh.errors import NodemeshError
from nodemesh.manifests import syntax
from nodemesh.manifests.faults import Fault
from nodemesh.manifests.files import manifests
from nodemesh.manifests.objects import Manifest

_PATH = ("spec", "firewall", "rules")


def _spec(file: str, text: str, cluster: str) -> NodeClusterSpec:
    found: list[NodeClusterSpec] = []
    for item in manifests(syntax.documents(file, text.encode()), "default"):
        if isinstance(item, Fault):
            raise NodemeshError(str(item))
        if item.kind is NodeCluster and item.key.name == cluster:
            found.append(_valid_spec(item))
    if len(found) != 1:
        count = "more than one" if found else "no"
        raise NodemeshError(
            f"{file} holds {count} NodeCluster {cluster}; name the file that has it"
        )
    return found[0]


def _valid_spec(manifest: Manifest) -> NodeClusterSpec:
    for path, message in manifest.validation.faults:
        raise NodemeshError(str(manifest.fault(path, message)))
    assert isinstance(manifest.resource, NodeCluster)
    return manifest.resource.spec


def _get(node: yaml.Node | None, *keys: str) -> yaml.Node | None:
    for key in keys:
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        node = next((value for name, value in pairs if name.value == key), None)
    return node


def _says(node: yaml.Node | None, text: str) -> bool:
    return node is not None and node.value == text


def _root(text: str, cluster: str) -> yaml.Node | None:
    for root in yaml.compose_all(text, yaml.SafeLoader):
        if _says(_get(root, "kind"), "NodeCluster") and _says(
            _get(root, "metadata", "name"), cluster
        ):
            return root
    return None


def _end(node: yaml.Node) -> int:
    """Where its last value ends. A block's own mark lies past the comments that follow it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(node, yaml.MappingNode) else last)
    return int(node.end_mark.index)


def _flow(text: str, value: object) -> str:
    return (
        json.dumps(value) if text.lstrip()[0] == "{" else output.dump(value, one_line=True).strip()
    )


def _extend(text: str, node: yaml.CollectionNode, addition: object) -> str:
    """Add entries at the end of a list or a mapping."""
    if node.flow_style:
        last = node.value[-1] if node.value else None
        at = _end(last[1] if isinstance(last, tuple) else last) if last else _end(node) - 1
        return text[:at] + (", " if last else "") + _flow(text, addition)[1:-1] + text[at:]
    lines = textwrap.indent(output.dump(addition, depth=1), " " * _column(text, node))
    at = (text + "\n").index("\n", _end(node) - 1)
    return f"{text[:at]}\n{lines.rstrip()}{text[at:]}"


def _column(text: str, node: yaml.CollectionNode) -> int:
    """How far the entries of a block are indented."""
    first = node.value[0][0] if isinstance(node, yaml.MappingNode) else node.value[0]
    start = first.start_mark.index
    at = start if isinstance(node, yaml.MappingNode) else text.rindex("-", 0, start)
    return int(at - text.rfind("\n", 0, at) - 1)


def _with_rule(text: str, root: yaml.Node, rule: Json) -> str:
    rules = _get(root, *_PATH)
    for old in rules.value if isinstance(rules, yaml.SequenceNode) else ():
        if _says(_get(old, "name"), rule["name"]):
            return text[: old.start_mark.index] + _flow(text, rule) + text[_end(old) :]
    addition: object = [rule]
    for length in range(len(_PATH), -1, -1):
        node = _get(root, *_PATH[:length])
        if isinstance(node, yaml.CollectionNode):
            return _extend(text, node, addition)
        if node is not None:  # The key is there, with no value.
            start = node.start_mark.index
            return f"{text[:start].rstrip(' ')} {_flow(text, addition)}{text[_end(node) :]}"
        addition = {_PATH[length - 1]: addition}
    return text


def merged(file: str, cluster: str, rules: list[Json]) -> tuple[bytes, NodeClusterSpec]:
    """The file's new content, and its spec until now. A rule replaces the one with its name."""
    try:
        data = Path(file).read_bytes()
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise NodemeshError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise NodemeshError(f"{file} is not UTF-8; save it as UTF-8 text") from None
    before = _spec(file, text, cluster)
    held = {rule.name: rule.document() for rule in before.firewall.rules}
    changed = [rule for rule in rules if held.get(rule["name"]) != rule]
    if not (changed or before.imported_from):
        return data, before
    expected: Json = before.document() | {"importedFrom": None}
    expected["firewall"]["rules"] = list((held | {rule["name"]: rule for rule in rules}).values())
    try:
        if before.imported_from:  # It is the user's own now, and no import may replace it.
            text = re.sub(r"(?m)^ *importedFrom: .*\n", "", text)
        for rule in changed:
            text = _with_rule(text, root, rule) if (root := _root(text, cluster)) else text
        intact = _spec(file, text, cluster) == NodeClusterSpec.model_validate(expected)
    except (yaml.YAMLError, NodemeshError, ValueError):
        intact = False
    if not intact:
        raise NodemeshError(
            f"the rules cannot be added to {file} as it is written, or would be over 256; import "
            "without --merge-into, and copy them from the output's NodeCluster"
        )
    return (text.replace("\n", "\r\n") if b"\r\n" in data else text).encode(), before
