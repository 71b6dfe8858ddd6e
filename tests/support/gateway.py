"""The gateway's authority: its Secret, what hosts hold of it, and the command that rotates it."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from cryptography import x509

from nodemesh.lab.operator_pod import NAMESPACE
from nodemesh.pki import certificates
from tests.support.team import nodemesh
from tests.support.waiting import eventually

GENERATED = "nodemesh-authority"


def secret(team, name=GENERATED):
    return team.kube.call("GET", "secrets", NAMESPACE, name)["data"]


def edit_secret(team, name, data):
    team.kube.call("PATCH", "secrets", NAMESPACE, name, {"data": data})


def _identity(machine):
    return json.loads((machine.state / "identity.json").read_text())


def trusted(machine):
    bundle = x509.load_pem_x509_certificates(_identity(machine)["authority"].encode())
    return [*map(certificates.certificate_pem, bundle)]


def issuer(machine):
    return certificates.read_certificate(_identity(machine)["certificate"]).issuer


def _arguments(team, options):
    return ("rotate", "gateway", f"--kubeconfig={team.kube.kubeconfig}", *options)


class Rotate:
    """The command, which runs beside the block and is killed at its end."""

    def __init__(self, team, *options):
        self._command = [sys.executable, "-m", "nodemesh", *_arguments(team, options)]

    @staticmethod
    def run(team, *options):
        return nodemesh(*_arguments(team, options))

    def __enter__(self):
        self._file = tempfile.NamedTemporaryFile()
        self._process = subprocess.Popen(self._command, stdout=self._file, stderr=self._file)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        print(f"--- rotate gateway\n{self._output()}")
        self._file.close()

    def _output(self):
        return Path(self._file.name).read_text()

    def says(self, pattern):
        eventually(lambda: re.search(pattern, self._output(), re.MULTILINE))

    def ends(self):
        eventually(lambda: self._process.poll() is not None, 90)
        assert self._process.returncode == 0
        return self._output()
