"""Two operator Pods behind the gateway's Service, with stand-ins for kubelet and kube-proxy.

Which Pods the Service selects is decided by Kubernetes' own endpointslice controller.
"""

import json
import sys
import threading
from datetime import datetime

from nodemesh.lab.operator_pod import NAMESPACE, OperatorPod
from nodemesh.lab.site import API_PORT, GATEWAY_HOST, GATEWAY_PORT, METRICS_PORT
from tests.support.waiting import eventually

_FETCH = (
    "import sys, urllib.request as r; print(r.urlopen(sys.argv[1], timeout=30).read().decode())"
)
_WORKER = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "worker"}}


def _nft(lab, script):
    lab.site.run("nft", "-f-", stdin=script)


class Replica(OperatorPod):
    def __init__(self, lab, kube, number):
        super().__init__(lab.site, lab.control_plane, f"replica-{number}")
        self.address = f"198.51.100.{number}"
        self.api_port = API_PORT + number  # A port of its own, so that it can be blocked alone.
        self._lab, self._kube = lab, kube

    def schedule(self):
        self._site.ip(f"address replace {self.address}/32 dev lo")
        self.start()
        binding = {"metadata": {"name": self.name}, "target": _WORKER["metadata"]}
        self._kube.call("POST", "pods", NAMESPACE, f"{self.name}/binding", binding)

    def start(self):
        if self.process.pid is None:
            self.process.log.write_text("")
        super().start(
            {"NODEMESH_BIND": self.address, "KUBERNETES_SERVICE_PORT": str(self.api_port)}
        )

    def become_ready(self):
        self.wait_for_log("standing by")
        pod = self._kube.call("GET", "pods", NAMESPACE, self.name)
        for probe in ("livenessProbe", "readinessProbe"):
            self.fetch(pod["spec"]["containers"][0][probe]["httpGet"]["path"])
        status = {
            "phase": "Running",
            "podIPs": [{"ip": self.address}],
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        self._kube.call("PATCH", "pods", NAMESPACE, f"{self.name}/status", {"status": status})

    def remove(self):
        self.process.stop()
        self._kube.call("DELETE", "pods", NAMESPACE, self.name, gracePeriodSeconds=0)
        (self._account / "pod.json").unlink(missing_ok=True)

    def fetch(self, path):
        url = f"http://{self.address}:{METRICS_PORT}{path}"
        return self._site.run(sys.executable, "-c", _FETCH, url)

    def logged(self, text):
        """When it logged this, since it was last started."""
        lines = [line for line in self.process.log.read_text().splitlines() if text in line]
        return [datetime.fromisoformat(json.loads(line)["time"]) for line in lines]

    def cut_from_api(self):
        _nft(self._lab, f"add element ip pods cut {{ {self.api_port} }}\n")

    def heal(self):
        _nft(self._lab, "flush set ip pods cut\n")


class Deployment:
    def __init__(self, lab, kube):
        self.replicas = [Replica(lab, kube, number) for number in (1, 2)]
        self._lab, self._kube = lab, kube
        self._closed = threading.Event()
        self._proxy = threading.Thread(target=self._follow_endpoints, daemon=True)

    def start(self):
        ports = ", ".join(str(replica.api_port) for replica in self.replicas)
        table = f"""table ip pods {{
            set cut {{ type inet_service; }}
            chain service {{ type nat hook prerouting priority -100; }}
            chain api {{
                type nat hook output priority -100; tcp dport {{ {ports} }} redirect to :{API_PORT}
            }}
            chain cable {{ type filter hook output priority -200; tcp dport @cut drop; }}
        }}\n"""
        _nft(self._lab, table)
        self._proxy.start()
        self._kube.kubectl("apply", "-f-", stdin=json.dumps(_WORKER))
        for replica in self.replicas:
            replica.schedule()
        for replica in self.replicas:
            replica.become_ready()

    def close(self):
        self._closed.set()
        self._proxy.join()
        for replica in self.replicas:
            replica.remove()
            print(f"--- {replica.name}\n{replica.process.log.read_text()[-10000:]}")
        _nft(self._lab, "delete table ip pods\n")
        self._kube.kubectl("delete", "-f-", stdin=json.dumps(_WORKER))
        assert not any("Traceback" in r.process.log.read_text() for r in self.replicas)

    def endpoints(self, service="nodemesh-gateway"):
        selector = f"kubernetes.io/service-name={service}"
        slices = self._kube.call("GET", "endpointslices", NAMESPACE, labelSelector=selector)
        listed = [entry for part in slices["items"] for entry in part["endpoints"] or ()]
        return sorted(entry["addresses"][0] for entry in listed if entry["conditions"]["ready"])

    def holder(self):
        return self._kube.call("GET", "leases", NAMESPACE, "nodemesh")["spec"].get("holderIdentity")

    def roles(self):
        """Wait until the Service reaches the Lease's holder alone. Return it, and the other."""

        def settled():
            leader, standby = sorted(self.replicas, key=lambda r: r.name != self.holder())
            assert (self.holder(), self.endpoints()) == (leader.name, [leader.address])
            return leader, standby

        return eventually(settled)

    def _follow_endpoints(self):
        routed, match = None, f"ip daddr {GATEWAY_HOST} tcp dport {GATEWAY_PORT}"
        while not self._closed.wait(0.2):
            if (addresses := self.endpoints()) != routed:
                rules = [f"add rule ip pods service {match} dnat to {to}\n" for to in addresses]
                _nft(self._lab, "".join(["flush chain ip pods service\n", *rules]))
                routed = addresses
