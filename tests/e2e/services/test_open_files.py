"""Telling a real process's data from its logs and scratch files."""

import subprocess
from pathlib import Path

import pytest

from nodemesh.agent.features.services import open_files
from nodemesh.agent.linux import daemons
from nodemesh.protocol.services import user_id

_SETUP = """
mount -t tmpfs tmpfs /tmp; mount -t tmpfs -o mode=777 tmpfs /mnt
mkdir -m 777 /mnt/logs; mkdir -m 755 /mnt/code; echo text > /mnt/code/page; cd /tmp
"$@"
"""
_PROGRAM = """
import ctypes, fcntl, os, sys, time
kept = eval(sys.argv[1]); print(flush=True); sys.stdin.read()
"""
_MAP_AND_CLOSE = (
    "[f := open('/mnt/db', 'w+'), f.truncate(9), "
    "ctypes.CDLL(None).mmap(None, 9, 3, 1, f.fileno(), None), f.close()]"
)


@pytest.mark.parametrize(
    ("code", "data"),
    [
        ("open('/mnt/db', 'w')", ["/mnt/db"]),
        ("open('/mnt/appendonly.aof', 'a')", ["/mnt/appendonly.aof"]),
        ("open('/mnt/000003.log', 'w+')", ["/mnt/000003.log"]),
        ("open(b'/mnt/a b\\xff', 'w')", ["/mnt/a b\udcff"]),
        ("fcntl.flock(os.open('/mnt', os.O_RDONLY), fcntl.LOCK_EX)", ["/mnt"]),
        (_MAP_AND_CLOSE, ["/mnt/db"]),
        ("os.chdir('/mnt')", ["/mnt"]),
        ("os.chdir('/mnt/code'), open('page')", []),
        ("[open(f'/mnt/{n}', 'a') for n in ('a.log', 'a.log.1', 'access_log', 'logs/today')]", []),
        ("open('/tmp/scratch', 'w'), open('/dev/null', 'w'), os.memfd_create('x')", []),
        ("open('/mnt/scratch', 'w'), os.unlink('/mnt/scratch')", []),
    ],
)
def test_what_counts_as_data(code, data):
    assert data_of(code, []) == data


@pytest.mark.parametrize(
    ("setting", "written", "counts"),
    [
        ("--state=/mnt/state.json", "state.json", True),
        ("sqlite:////mnt/app.db?mode=rw", "app.db", True),
        ("cd /mnt/; serve", "state.json", True),
        ("/mnt/code", "state.json", False),
        ("/mnt", "access.log", False),
        ("/mnt", "server.pid", False),
    ],
)
def test_a_file_that_is_closed_again_counts_if_the_spec_points_to_it(setting, written, counts):
    code = f"time.sleep(0.05), open('/mnt/{written}', 'w').close()"
    assert data_of(code, [setting]) == [f"/mnt/{written}"] * counts


def data_of(code, settings):
    confined = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    program = [*daemons.unprivileged("someone"), "/usr/bin/python3", "-c", _PROGRAM, code]
    command = [*confined, "sh", "-ec", _SETUP, "sh", *program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        # An agent shares its instances' files. Here /mnt is only the program's.
        root = f"/proc/{process.pid}/root"
        named = [Path(f"{root}{path}") for path in open_files.named_paths(settings)]
        found = open_files.data_paths(process.pid, user_id("someone"), named)
        return [path.removeprefix(root) for path in found]
