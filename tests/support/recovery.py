"""Backing a lab up, and losing its Kubernetes cluster."""

import json
import shutil
import signal

from tests.support.team import nodemesh

PASSPHRASE = "correct horse, größer"


def with_passphrase(verb, file, *arguments, passphrase=PASSPHRASE):
    """Run `nodemesh backup` or `nodemesh restore`."""
    secret = file.with_name("passphrase")
    secret.write_text(f"{passphrase}\n")
    return nodemesh(verb, file, "--passphrase-file", secret, *arguments)


def replace_kubernetes(lab):
    """Leave the hosts running beside a new API server, which has an empty etcd."""
    for name in ("operator", "controller-manager", "apiserver", "etcd"):
        lab.site.process(name).stop(signal.SIGKILL)
    for folder in ("control-plane", "pods"):
        shutil.rmtree(lab.folder / folder)
    lab.control_plane.create()


def listed(lab, kinds, *arguments):
    return json.loads(lab.control_plane.kubectl("get", kinds, "-ojson", *arguments))["items"]
