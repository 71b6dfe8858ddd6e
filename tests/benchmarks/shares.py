"""Divides the machine's processor between the hosts, so that they disturb each other less.

Real servers have a processor each. There, the hosts cannot starve the control plane, and the work
of a hundred agents does not delay the answer to a probe of Serf. Here it would, and the gossip
about the suspects would then keep the machine too busy to answer the next probes.
"""

import contextlib
import itertools
import os
import threading
from pathlib import Path

import psutil

from nodemesh.lab.cgroups import Cgroups

# For cgroup v1 and v2: the file that holds a group's weight, and its default.
_WEIGHTS = {"cpu.shares": 1024, "cpu.weight": 100}
# Against one process of the control plane: a host, and the network daemons of all hosts.
_HOST_WEIGHT, _NETWORK_WEIGHT = 0.02, 4
# Each with its first argument, since the agent also runs `serf version`.
_NETWORK_DAEMONS = {("serf", "agent"), ("wireguard-go", "--foreground")}
_POLL_SECONDS = 0.2


def _files(cgroups, name):
    return [file for group in cgroups._groups() if (file := Path(group, name)).exists()]


def _set_weight(cgroups, factor):
    """Return the file that lists the processes to which the weight applies."""
    for name, default in _WEIGHTS.items():
        for file in _files(cgroups, name):
            file.write_text(str(int(default * factor)))
            return file.with_name("cgroup.procs")
    raise AssertionError("this benchmark needs the cgroups' cpu controller")


class Shares:
    """Weighs each host that is added, and moves its network daemons once they have started.

    Each host gets one core, since Go's programs otherwise spend much of their time on waking
    threads on the others.
    """

    def __init__(self, lab):
        self._folder = lab.folder
        self._cores = itertools.cycle(sorted(os.sched_getaffinity(0)))
        network = Cgroups(lab.folder, "network-daemons")
        network.create(with_limits=True)
        self._network = _set_weight(network, _NETWORK_WEIGHT)
        self._awaited = {}  # By each host's list of processes, the daemons that have yet to start.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._move_daemons)
        self._thread.start()

    def add(self, machine):
        cgroups = Cgroups(self._folder, f"{machine.name}.containers")
        for file in _files(cgroups, "cpuset.cpus"):
            file.write_text(str(next(self._cores)))
        self._awaited[_set_weight(cgroups, _HOST_WEIGHT)] = set(_NETWORK_DAEMONS)
        return machine

    def close(self):
        self._closed.set()
        self._thread.join()

    def _move_daemons(self):
        while not self._closed.wait(_POLL_SECONDS):
            for processes, awaited in list(self._awaited.items()):
                with contextlib.suppress(FileNotFoundError, ProcessLookupError, psutil.Error):
                    for pid in processes.read_text().split() if awaited else ():
                        process = psutil.Process(int(pid))
                        if (daemon := (process.name(), *process.cmdline()[1:2])) in awaited:
                            self._network.write_text(pid)
                            awaited.remove(daemon)
