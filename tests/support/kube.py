"""A synchronous Kubernetes client that shares no code with the product's."""

import json
import threading
from collections import defaultdict

import requests
from kubernetes import client, config

from nodemesh.api.crds import KINDS
from nodemesh.lab import tools
from tests.support.commands import execute
from tests.support.invariants import FOLLOWS_A_GAP

OURS = [kind.plural for kind in KINDS]
_ROOTS = {
    **dict.fromkeys(OURS, "/apis/nodemesh.io/v1alpha1"),
    "statefulsets": "/apis/apps/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "leases": "/apis/coordination.k8s.io/v1",
    "endpointslices": "/apis/discovery.k8s.io/v1",
}

_FROM_CACHE = {"resourceVersion": "0"}


class Kube:
    def __init__(self, kubeconfig):
        self.kubeconfig = str(kubeconfig)
        self._settings = client.Configuration()
        config.load_kube_config(self.kubeconfig, client_configuration=self._settings)
        self._http = self.session()

    def session(self):
        settings, http = self._settings, requests.Session()
        http.trust_env = False
        http.verify = settings.ssl_ca_cert
        http.cert = settings.cert_file and (settings.cert_file, settings.key_file)
        http.headers.update({s["key"]: s["value"] for s in settings.auth_settings().values()})
        return http

    def url(self, plural, namespace=None, name=None):
        parts = [
            _ROOTS.get(plural, "/api/v1"),
            namespace and f"namespaces/{namespace}",
            plural,
            name,
        ]
        return self._settings.host + "/".join(part for part in parts if part)

    def call(self, method, plural, namespace=None, name=None, body=None, **query):
        """Return the answer, or None for an object that does not exist."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        url, headers = self.url(plural, namespace, name), {"Content-Type": kind}
        answer = self._http.request(
            method, url, json=body, params=query, headers=headers, timeout=60
        )
        if answer.status_code == 404 and method in ("GET", "DELETE"):
            return None
        assert answer.ok, answer.text
        return answer.json()

    def kubectl(self, *arguments, stdin=None, check=True):
        command = [tools.path("kubectl"), "--kubeconfig", self.kubeconfig, *arguments]
        return execute(command, stdin=stdin, check=check)


class History:
    """Every version of every nodemesh object, as a watch delivered it.

    A restarted API server cannot replay what a watch has missed, so the next version is marked.
    """

    def __init__(self, kube):
        self._kube = kube
        self._versions = defaultdict(list)
        self._closed = threading.Event()
        for plural in OURS:
            threading.Thread(target=self._watch, args=[plural], daemon=True).start()

    def of(self, namespace):
        return list(self._versions[namespace])

    def close(self):
        self._closed.set()

    def _watch(self, plural):
        http, resume, known = self._kube.session(), _FROM_CACHE, set()
        while not self._closed.is_set():
            query = {"watch": "true", "allowWatchBookmarks": "true", **resume}
            try:
                with http.get(self._kube.url(plural), params=query, stream=True) as answer:
                    answer.raise_for_status()
                    for line in answer.iter_lines(chunk_size=None):
                        event = json.loads(line)
                        meta = event["object"]["metadata"]
                        if event["type"] == "ERROR":
                            resume = _FROM_CACHE
                            break
                        resume = {"resourceVersion": meta["resourceVersion"]}
                        if event["type"] == "ADDED" and meta["uid"] in known:
                            event["object"][FOLLOWS_A_GAP] = True
                        if event["type"] != "BOOKMARK":
                            known.add(meta["uid"])
                            self._versions[meta["namespace"]].append(event["object"])
            except (requests.RequestException, json.JSONDecodeError):
                self._closed.wait(0.2)
