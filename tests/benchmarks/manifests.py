"""How long `validate` and `render` take, from start to exit, as the number of Nodes grows."""

import json
import sys
import tempfile
import time
from pathlib import Path

from nodemesh.lab import processes
from tests.support.team import nodemesh

CLUSTER = """\
apiVersion: nodemesh.io/v1alpha1
kind: NodeCluster
metadata: {name: prod}
spec:
  network: {cidr: 172.16.0.0/16, workloadCIDR: 10.0.0.0/8}
  nodeClasses: {general: {labels: {disk: ssd}}}
  pools: {apps: {nodeClass: general}}
"""
NODE = """\
---
apiVersion: nodemesh.io/v1alpha1
kind: Node
metadata:
  name: node-{number}
  labels:
    rack: rack-{high}
spec:
  cluster: prod
  pool: apps
  address: 172.16.{high}.{low}
  endpoint: node-{number}.example.test
"""
SMALL, LARGE = 1_000, 10_000


def seconds(*arguments):
    """The best of three runs."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        done = nodemesh(*arguments, env=processes.environment())  # So that it starts afresh.
        times.append(time.perf_counter() - start)
        assert done.returncode == 0, done.stdout + done.stderr
    return min(times)


def measure():
    results = {"validate": {}, "render": {}}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "fleet.yaml")
        for size in (1, SMALL, LARGE):
            nodes = (NODE.format(number=n, high=n // 250, low=n % 250 + 1) for n in range(size))
            file.write_text(CLUSTER + "".join(nodes))
            for command, times in results.items():
                times[size] = seconds(command, file)
    return {
        command: {"seconds": {str(size): round(taken, 2) for size, taken in times.items()}}
        for command, times in results.items()
    }


if __name__ == "__main__":
    json.dump(measure(), sys.stdout, indent=2)
    print()
