"""The checkout's own files, and the programs that check them."""

import os
import socket
from pathlib import Path

import yaml

from nodemesh.lab import tools
from tests.support.commands import execute

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
RELEASE = "95a3378"


def run(*command, cwd=ROOT, stdin=None, **variables):
    env = os.environ | {"PATH": tools.search_path(), **variables}
    return execute(command, stdin=stdin, cwd=cwd, env=env).stdout


def documents(text):
    return [document for document in yaml.safe_load_all(text) if document]


def kustomize(folder):
    return documents(run("kubectl", "kustomize", folder))


def only(objects, kind, prefix=""):
    (found,) = (
        o for o in objects if o["kind"] == kind and o["metadata"]["name"].startswith(prefix)
    )
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def released(folder, commit=RELEASE):
    """Write the files of a release into a folder, from the checkout's history."""
    archive = folder / "release.tar"
    git = ["git", "-c", f"safe.directory={ROOT}", "archive", f"--output={archive}", commit]
    done = execute(git, cwd=ROOT, check=False)
    assert done.returncode == 0, f"run `git fetch --unshallow`: {done.stderr}"
    run("tar", "--extract", "--file", archive, cwd=folder)
    return folder
