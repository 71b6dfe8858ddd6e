"""Copies of a host's certificates, and where they are let in."""

import secrets
import shutil

from tests.support.waiting import SLOWDOWN

API = "api.svc.mesh.internal"
REFUSED = set()
_FOLDERS = {
    "client": "quorum-client",
    "root": "quorum-root",
    "peer": "quorum-peer",
    "proxy": "service-web",
}


class Copies:
    """What `owner` holds now, as used on `user` against `server`, which runs the instance `api`."""

    def __init__(self, owner, user, server, api):
        self._user, self._server, self._api = user, server, api
        self._owners_address = owner.mesh_address
        name = f"copies-{secrets.token_hex(4)}"
        for host in {user, server}:
            shutil.copytree(owner.state / "certificates", host.etc / name)
        self._folder = f"/etc/nodemesh/{name}"
        self._held = [k for k, folder in _FOLDERS.items() if (user.etc / name / folder).exists()]

    def keep_asking_the_proxy(self):
        """Its log has a line for each request, with the status and the connections it took."""
        files = self._files("proxy")
        to, line = f"{API}:15443:{self._api['address']}", "%{stderr}%{http_code} %{num_connects}\n"
        options = ("-s", "-o/dev/null", "--rate", "10/s", "-w", line, "--resolve", to, *files)
        return self._user.spawn("curl", *options, f"https://{API}:15443/?[1-3000]")

    def work_at(self):
        working = {kind for kind in self._held if self._works(kind)}
        print(f"of {self._owners_address}'s {self._held}, these work: {working}")
        return working

    def _files(self, kind):
        folder = f"{self._folder}/{_FOLDERS[kind]}"
        own = ("--cert", f"{folder}/tls.crt", "--key", f"{folder}/tls.key")
        return ("--cacert", f"{folder}/ca.crt", *own)

    def _works(self, kind):
        files, server = self._files(kind), self._server
        if kind == "proxy":
            to = f"{API}:15443:{self._api['address']}"
            return self._user.fetch(f"https://{API}:15443", "--resolve", to, *files).endswith("api")
        if kind == "peer":
            return "peerURLs" in self._as_peer(files)
        options = (f"--endpoints=https://{server.mesh_address}:2379", *files)
        limits = (f"--{limit}-timeout={SLOWDOWN:g}s" for limit in ("dial", "command"))
        done = self._user.run("etcdctl", *options, *limits, "get", "key", check=False)
        return done.returncode == 0

    def _as_peer(self, files):
        """etcd takes a peer's certificate only from the address in it, which a successor has."""
        server, source = self._server, self._owners_address
        server.sh(f"ip address add {source}/32 dev lo scope host")
        try:
            url = f"https://{server.mesh_address}:2380/members"
            return server.fetch(url, "--no-alpn", "--interface", source, *files)
        finally:
            server.sh(f"ip address del {source}/32 dev lo")
