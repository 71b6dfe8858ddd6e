"""The lab as a whole: bringing it up and down, and finding its parts by name."""

import json
import os
import re
import shutil
import signal
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from pathlib import Path

from nodemesh.errors import NodemeshError, some
from nodemesh.lab import cgroups, nat, operator_pod, router, tools
from nodemesh.lab.containers import engines, image
from nodemesh.lab.containers.kubernetes_node import KubernetesNode
from nodemesh.lab.containers.operator_release import OperatorRelease
from nodemesh.lab.containers.registry import Registry
from nodemesh.lab.control_plane import NODE_NAME, ControlPlane
from nodemesh.lab.host import Host, Uplink
from nodemesh.lab.operator_pod import OperatorPod
from nodemesh.lab.router import Router
from nodemesh.lab.server import Server
from nodemesh.lab.site import Feature, Site
from nodemesh.pki import tokens
from nodemesh.pki.authority import PUBLIC_CONFIG_MAP

_MARKER = "nodemesh-lab-v1"
_TOKEN_LIFETIME = timedelta(days=30)


def default_folder() -> Path:
    return Path(os.environ.get("NODEMESH_LAB_DIR") or "/var/lib/nodemesh-lab").absolute()


def install_for(features: Collection[Feature], progress: tools.Progress) -> None:
    """Install what these features need beyond the ordinary lab's programs."""
    if Feature.KUBELET in features:
        image.download(progress)
        tools.install(progress, conda=tools.CONDA | {"helm": "kubernetes-helm=4"})
    if features:
        engines.install(progress)


class Lab:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.site = Site(folder)
        self.control_plane = ControlPlane(self.site)
        self.operator = OperatorPod(self.site, self.control_plane)
        self.release = OperatorRelease(self.site, self.control_plane)

    @property
    def running(self) -> bool:
        return self.site.init.pid is not None

    def up(self, hosts: int, progress: tools.Progress, features: Collection[Feature] = ()) -> None:
        """Start whatever is not running. A lab that fails to start leaves only its logs."""
        fresh = not (self.running and (self.folder / "complete").exists())
        if not fresh:
            self._require(*features)
        elif features:
            engines.check_machine()
        try:
            if fresh:
                self._create(progress, features)
            self.control_plane.start_apiserver()
            self._start_backend(progress, fresh)
            progress("Starting the operator")
            self.start_operator()
            if hosts:
                progress(f"Starting {hosts} hosts and their agents")
            self._start_hosts([f"node-{number}" for number in range(1, hosts + 1)])
            (self.folder / "complete").touch()
        except BaseException:
            if fresh:
                self._kill_all()
            raise

    def add_router(self) -> None:
        if not (bgp_router := Router(self.site)).disk.exists():
            bgp_router.create()

    def down(self) -> None:
        if (self.folder / _MARKER).exists():
            self._kill_all()
            shutil.rmtree(self.folder)

    def start_operator(self, settings: Mapping[str, str] | None = None) -> None:
        if self.site.has(Feature.KUBELET):
            self._reachable_release().start()
            return
        self.operator.start(settings)
        if self.control_plane.apiserver.pid:  # Without it, the operator waits.
            self.operator.wait_for_log("the gateway is listening")

    def stop_operator(self) -> None:
        if self.site.has(Feature.KUBELET):
            self._reachable_release().stop()
        else:
            self.operator.process.stop()

    def log(self, name: str) -> bytes:
        in_pods = self.site.has(Feature.KUBELET) and self.running
        if name == "operator" and in_pods:
            return self._reachable_release().log().encode()
        known = {log.stem: log for log in sorted((self.folder / "logs").glob("*.log"))}
        if name not in known:
            raise NodemeshError(f"the lab has no log {name}; it has {some([*known], 20) or 'none'}")
        return known[name].read_bytes()

    def push(self, source: Path, name: str) -> str:
        if not self.site.has(Feature.KUBELET):  # That brings a registry too.
            self._require(Feature.REGISTRY)
        return Registry(self.site).push(source, name)

    def hosts(self) -> list[Host]:
        disks = sorted((self.folder / "hosts").iterdir())
        return [self._host_named(disk.name) for disk in disks]

    def _host_named(self, name: str) -> Host:
        if name == router.NAME:
            return Router(self.site)
        if (server := Server(self.site, name)).root.exists():
            return server
        if name == engines.REGISTRY:
            return Registry(self.site)
        if name == NODE_NAME:
            return KubernetesNode(self.site)
        return (nat.Nat if name.startswith(nat.PREFIX) else Host)(self.site, name)

    def add_host(
        self, name: str, behind: str | None, *, ipv4: bool, ipv6: bool, debian: int | None = None
    ) -> None:
        """Add a host with an agent or, with `debian`, a bare server that runs that release."""
        named = re.fullmatch(r"[a-z][-a-z0-9]{0,30}", name) and type(self._host_named(name)) is Host
        if not named or self.site.process(name).log.exists():
            raise NodemeshError(f"{name!r} is taken or cannot name a host; try node-9")
        if behind and (ipv6 or not re.fullmatch(rf"{nat.PREFIX}[-a-z0-9]{{0,20}}", behind)):
            raise NodemeshError("a NAT router carries only IPv4, and has a name such as nat-1")
        if not ipv4 and self.site.has(Feature.KUBELET):
            raise NodemeshError("under --kubelet the gateway has only IPv4; try --uplink dual")
        nat_router = self._host_named(behind) if behind else None
        if nat_router and not nat_router.disk.exists():
            nat_router.create()
        uplink = Uplink(nat_router.number if nat_router else None, ipv4, ipv6)
        if debian:
            Server(self.site, name, debian).create(uplink)
        else:
            Host(self.site, name).create(uplink)
            self._start_hosts([name])

    def host(self, name: str) -> Host:
        hosts = {host.name: host for host in self.hosts()}
        if name not in hosts:
            raise NodemeshError(f"the lab has no host {name}; it has {some([*hosts]) or 'none'}")
        return hosts[name]

    def authority_pem(self) -> str:
        return self.control_plane.kubectl(
            *("get", "configmap", PUBLIC_CONFIG_MAP, "--namespace", operator_pod.NAMESPACE),
            r"--output=jsonpath={.data.ca\.crt}",
        )

    def enroll(self, hosts: Sequence[Host], namespace: str = "default") -> None:
        """Give each host a new token for its own name. A running agent notices the new token."""
        authority = self.authority_pem()
        made = [tokens.create(authority, namespace, h.name, _TOKEN_LIFETIME) for h in hosts]
        listed = {"apiVersion": "v1", "kind": "List", "items": [secret for _, secret in made]}
        self.control_plane.kubectl("create", "--filename=-", stdin=json.dumps(listed))
        for host, (token, _) in zip(hosts, made, strict=True):
            host.give_token(token.reveal())

    def _require(self, *features: Feature) -> None:
        if flags := [f"--{feature}" for feature in features if not self.site.has(feature)]:
            raise NodemeshError(
                f"this lab was started without {' and '.join(flags)}; "
                f"run `nodemesh lab down`, and then `nodemesh lab up` with {' '.join(flags)}"
            )

    def _reachable_release(self) -> OperatorRelease:
        if self.control_plane.apiserver.pid is None:
            raise NodemeshError(
                "the operator runs in Pods, which are managed through the API server; "
                "run `nodemesh lab start apiserver` first"
            )
        return self.release

    def _kill_all(self) -> None:
        self.site.init.stop(signal.SIGKILL)
        cgroups.remove_all(self.folder)

    def _start_backend(self, progress: tools.Progress, fresh: bool) -> None:
        registry = Registry(self.site)
        if any(map(self.site.has, Feature)):
            progress("Starting the registry")
            registry.start()
        if self.site.has(Feature.KUBELET):
            progress("Starting containerd and the kubelet")
            KubernetesNode(self.site).start(registry)
            if fresh:
                progress("Building the operator's image")
                image.build(registry)

    def _create(self, progress: tools.Progress, features: Collection[Feature]) -> None:
        self.down()
        if self.folder.exists() and any(self.folder.iterdir()):
            raise NodemeshError(
                f"{self.folder} holds other files; set NODEMESH_LAB_DIR to a new or empty folder"
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / _MARKER).touch()
        for part in ("logs", "pids", "hosts"):
            (self.folder / part).mkdir()
        for feature in features:
            self.site.enable(feature)
        progress("Starting etcd and the Kubernetes API server")
        self.site.create()
        self.control_plane.create()
        if Feature.KUBELET not in features:  # With a kubelet, the chart installs them.
            progress("Applying the CRDs and RBAC")
            operator_pod.install(self.control_plane)

    def _start_hosts(self, names: list[str]) -> None:
        hosts = [host for host in map(self._host_named, names) if not isinstance(host, Server)]
        for host in hosts:
            if not host.disk.exists():
                host.create()
            elif host.init.pid is None:
                host.power_on()
        if new := [host for host in hosts if not (host.etc / "token").exists()]:
            self.enroll(new)
        for host in hosts:
            host.start_agent()
        for host in hosts:
            host.agent.wait_until((host.state / "identity.json").exists)
