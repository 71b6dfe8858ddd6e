"""`environment` and `env_file`. What may be private goes into Secrets."""

import json
import shlex

from nodemesh.compose import confidential, naming
from nodemesh.compose.reading.nodes import Node
from nodemesh.compose.reading.project import located, shown
from nodemesh.compose.service import Service
from nodemesh.manifests import scalars
from nodemesh.planning.services.program import MAX_VALUE_BYTES


def _given(service: Service) -> dict[str, Node]:
    variables = service.shared.project.variables[service.key]
    given = dict(service.node["environment"].items())
    for name, node in given.items():
        if not node:
            node.value, node.unquoted = variables.get(name, node), False
        if not node:
            service.notes.leave_out(node, "it has no value here or in .env; give it one if needed")
        elif node.unquoted and node.text:
            read = scalars.resolve(node.text)
            number = isinstance(read, int | float) and not isinstance(read, bool)
            if (number or node.text.lower() in ("true", "false")) and json.dumps(read) != node.text:
                service.notes.add(
                    node,
                    "is kept as it is written, though Compose respells such a number or truth "
                    "value (0755 as 493, 1.10 as 1.1); put the text that you mean in quotes",
                )
    return given


def _from_files(service: Service) -> tuple[dict[str, Node], list[str]]:
    """The variables of the files that exist, and the Secrets that stand for the missing ones."""
    variables = service.shared.project.variables[service.key]
    found, missing = dict[str, Node](), list[str]()
    for entry in service.node["env_file"].entries():
        if not isinstance(entry.value, dict):
            entry = entry.holding({"path": entry})
        if entry["format"].text not in ("", "raw"):
            raise entry["format"].error("must be raw, or be left out")
        path, required = located(entry["path"]), entry["required"].boolean(default=True)
        if path.is_file():
            scope = variables.with_defaults({name: node.text for name, node in found.items()})
            found |= scope.read_file(shown(path), raw=bool(entry["format"]))
        elif required:
            stem, flag = (
                f"{service.name}-{path.name}",
                shlex.quote(f"--from-env-file={shown(path)}"),
            )
            why = f"there is no file {entry['path'].text}"
            missing.append(service.shared.stores.expect("Secret", stem, entry, why, flag))
        else:
            service.notes.leave_out(entry, "the file does not exist, and is not required")
    return found, missing


def _fits_in_secret(name: str, node: Node) -> bool:
    return naming.data_key(name) == name and len(node.text.encode()) <= MAX_VALUE_BYTES


def convert(service: Service) -> None:
    given, (from_files, secrets) = _given(service), _from_files(service)
    private = {name: node for name, node in from_files.items() if name not in given}
    for name, node in given.items():
        if node and confidential.is_secret_variable(name, node):
            private[name] = node
        elif node:
            service.append(node, "env", {"name": name, "value": node.text})
    data = {}
    for name, node in private.items():
        service.shared.confidential.add(node)
        if _fits_in_secret(name, node) and "\0" not in node.text:
            data[name] = node.text.encode()
        else:
            rule = "letters, digits, '-', '_' and '.' in its name, and up to 64 KiB of text"
            service.notes.leave_out(node, f"a variable in a Secret has {rule}; rename or mount it")
    origin = service.node["environment"] or service.node["env_file"]
    if data:
        secrets.append(service.shared.stores.add("Secret", f"{service.name}-env", data, origin))
    for secret in secrets:
        service.append(origin, "envFrom", {"secretRef": {"name": secret}})
