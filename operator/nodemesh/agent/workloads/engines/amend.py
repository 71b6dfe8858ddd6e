"""Adds to an OCI configuration what every workload gets: process 1, variables, mounts and limits.

Podman runs this file as a `precreate` hook, with the path of the additions. So a Secret is in no
command line, in no environment of a root process, and not in Podman's database. It imports as
little as it can, since it delays every start.
"""
# ruff: noqa: PTH123

import json
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

INIT = "/.nodemesh-init"
# These are a process 1 themselves, and s6 and systemd refuse to be anything else.
_INITS = ("/init", "/sbin/init", "/usr/sbin/init", "/lib/systemd/systemd")


def amend(config: "dict[str, Any]", additions: "dict[str, Any]") -> None:
    process, linux = config["process"], config["linux"]
    variables = dict(entry.partition("=")[::2] for entry in process.get("env", ()))
    variables |= additions["environment"]
    process["env"] = [f"{name}={value}" for name, value in variables.items()]
    if process["args"][0] not in _INITS:
        process["args"] = [INIT, "--", *process["args"]]
    process |= additions["process"]

    covered = {mount["destination"] for mount in additions["mounts"]}
    kept = [mount for mount in config["mounts"] if mount["destination"] not in covered]
    config["mounts"] = kept + additions["mounts"]

    if path := additions.get("userNamespace"):
        others = [entry for entry in linux["namespaces"] if entry["type"] != "user"]
        linux["namespaces"] = [{"type": "user", "path": path}, *others]

    devices = linux.get("resources", {}).get("devices")
    linux |= additions["linux"]
    if devices:
        linux["resources"]["devices"] = devices


def main() -> None:
    config = json.load(sys.stdin)
    with open(sys.argv[1], "rb") as file:
        amend(config, json.load(file))
    json.dump(config, sys.stdout)


if __name__ == "__main__":
    main()
