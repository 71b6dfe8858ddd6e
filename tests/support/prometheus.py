"""A real Prometheus on loopback, which scrapes the lab's operator every second."""

import contextlib
import json

import requests

from tests.support.project import free_port
from tests.support.waiting import eventually


class Prometheus:
    def __init__(self, address):
        self._address, self._http = address, requests.Session()
        self._http.trust_env = False

    def is_ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return self._http.get(f"http://{self._address}/-/ready", timeout=30).ok

    def get(self, path, **query):
        answer = self._http.get(f"http://{self._address}/api/v1/{path}", params=query, timeout=30)
        answer.raise_for_status()
        return answer.json()["data"]


@contextlib.contextmanager
def scraping(lab, folder):
    targets = [{"targets": [lab.site.forwarded("metrics")]}]
    job = {"job_name": "nodemesh", "scrape_interval": "1s", "static_configs": targets}
    (config := folder / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [job]}))
    address, process = f"127.0.0.1:{free_port()}", lab.site.process("prometheus")
    flags = {"config.file": config, "storage.tsdb.path": folder / "series"}
    flags |= {"web.listen-address": address}
    process.start(["prometheus", *(f"--{name}={value}" for name, value in flags.items())], forks=0)
    try:
        eventually((prometheus := Prometheus(address)).is_ready)
        yield prometheus
    finally:
        process.stop()
