"""The decisions about a workload that need no host: accounts, names, health and kept logs."""

import asyncio
import os
import random
from datetime import timedelta
from ipaddress import IPv4Address, ip_address

import pytest

from nodemesh.agent.features.services import health, listeners, open_files
from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.workloads import ended, remembered
from nodemesh.agent.workloads.engines import accounts, amend
from nodemesh.agent.workloads.isolation import cgroups, names
from nodemesh.agent.workloads.process import Process
from nodemesh.protocol.programs import Limits, Mount, Program
from nodemesh.protocol.services import Check, Workload

PASSWD = "root:x:0:0::/:/bin/sh\nbroken\nweb:x:70:71::/:/bin/sh\nfar:x:70000:0::/:/bin/sh\n"
GROUPS = "root:x:0:\nstaff:x:50:web\n"
CHECK = Check(interval=1, timeout=1, failures=2, port=80, restart_after=0)
ADDRESS = IPv4Address("10.208.0.2")


@pytest.mark.parametrize(
    ("user", "numbers"),
    [("", (0, 0)), ("web", (70, 71)), ("70", (70, 71)), ("web:staff", (70, 50)), ("9", (9, 0))],
)
def test_a_user_is_found_by_name_or_number(user, numbers):
    assert accounts.resolve(user, PASSWD, GROUPS) == numbers


@pytest.mark.parametrize(
    ("user", "cause"),
    [("ghost", "no user ghost"), ("web:ghost", "no group ghost"), ("far", "below 65536")],
)
def test_a_user_that_cannot_be_is_refused(user, cause):
    with pytest.raises(HostError, match=cause):
        accounts.resolve(user, PASSWD, GROUPS)


def test_any_passwd_file_gives_numbers_or_a_refusal_and_then_a_name():
    chance, pieces = random.Random(14), [*"::::\n", "web", "70", "x", "-1", "²", "9" * 5000]
    for _ in range(2000):
        passwd, groups = ("".join(chance.choices(pieces, k=20)) for _ in range(2))
        try:
            user, group = accounts.resolve(chance.choice(["web", "70", "web:x"]), passwd, groups)
        except HostError:
            continue
        files = {"passwd": passwd, "group": groups}
        files |= accounts.missing_entries(user, group, passwd, groups)
        assert accounts.missing_entries(user, group, *files.values()) == {}


def test_no_file_of_an_image_leads_out_of_it_or_blocks(tmp_path):
    (etc := tmp_path / "etc").mkdir()
    (etc / "passwd").symlink_to("../../../../../../../etc/group")
    (etc / "group").write_text("inside")
    os.mkfifo(etc / "pipe")
    assert [accounts.read(tmp_path, file) for file in ("passwd", "pipe", "no")] == [
        "inside",
        "",
        "",
    ]


def test_the_hosts_search_domains_follow_those_of_the_mesh():
    of_host = "domain old.test\nsearch a.test . b.test # c.test\r\noptions edns0 ndots:2\n"
    assert names.resolver_text("10.240.0.1", "m", of_host).splitlines() == [
        "nameserver 10.240.0.1",
        "search svc.m nodes.m a.test b.test",
        "options ndots:2",
    ]


@pytest.mark.parametrize(
    ("tcp", "udp", "said"),
    [
        ([("0.0.0.0", 80)], [], None),
        ([("::", 80)], [], None),
        ([("::1", 80), ("0.0.0.0", 81)], [], "it listens on 0.0.0.0:81, [::1]:80 only"),
        ([], [("0.0.0.0", 80)], "it listens on port 80 by UDP only"),
        ([], [], "it listens on no TCP port"),
    ],
)
def test_a_failed_check_says_what_is_listened_on(tcp, udp, said):
    sockets = ([(ip_address(address), port) for address, port in kind] for kind in (tcp, udp))
    found = listeners.describe(*sockets, ADDRESS, 80)
    assert (found and found.partition(";")[0]) == said


@pytest.mark.parametrize(
    ("results", "start_period", "its_own", "hangs"),
    [
        ([None, "x", "x"], None, True, True),
        ([None, "x"], None, True, False),
        ([None, "x", "x", None, "x"], None, True, False),
        ([None, "x", "x"], None, False, False),
        (["x", "x"], None, True, False),
        (["x", "x"], 60, True, False),
        (["x", "x"], 5, True, True),
    ],
)
def test_when_an_instance_counts_as_hung(results, start_period, its_own, hangs):
    check, verdict = Check(1, 1, 2, start_period=start_period, restart_after=0), health.Verdict()
    for problem in results:
        verdict.note(problem, counts=its_own, age=10, check=check)
    assert verdict.hangs(check) == hangs


def test_an_http_error_is_told_from_no_answer():
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def probes():
        here = IPv4Address("127.0.0.1")
        async with await asyncio.start_server(refuse, str(here)) as server:
            port = server.sockets[0].getsockname()[1]
            check = Check(interval=1, timeout=30, failures=1, port=port, path="/")
            assert await health.probe(check, here, here) == ("GET / answered 503", True)
        assert await health.probe(check, here, here) == (f"port {port}: Connection refused", False)

    asyncio.run(probes())


def test_only_what_another_instance_could_open_is_data():
    shared = Mount("media", "/media", host_path="/srv/media")
    mounts = (shared, Mount("kept", "/media/kept"))
    paths = ["/media/a", "/media/kept/a", "/var/a"]
    for image, last in (("0123456789", None), (None, "/var/a")):
        program = Program(("x",), image=image, mounts=mounts)
        assert [open_files.place_on_host(p, program) for p in paths] == ["/srv/media/a", None, last]
    assert not open_files.may_share_data(Program((), image="0123456789", mounts=mounts[1:]))


def test_an_image_with_its_own_init_gets_no_second_one():
    additions = {"environment": {}, "process": {}, "mounts": [], "linux": {}}
    for program, first in (("/init", "/init"), ("nginx", amend.INIT)):
        config = {"process": {"args": [program]}, "mounts": [], "linux": {}}
        amend.amend(config, additions)
        assert config["process"]["args"][0] == first


def test_a_limit_that_the_kernel_lacks_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    assert "needs cgroups" in cgroups.obstacle(Limits(), container=True)
    (tmp_path / "cgroup.procs").touch()
    (tmp_path / "cgroup.controllers").write_text("cpu pids\n")
    assert cgroups.obstacle(Limits(millicores=500, processes=9), container=True) is None
    assert "no memory controller" in cgroups.obstacle(Limits(memory=2**30), container=False)


def test_the_last_program_is_remembered_for_root_alone(tmp_path):
    program, lacking = Program(("x",), {"PASSWORD": "p"}), Workload("web", CHECK)
    remembered.keep(tmp_path, "a", Workload("web", CHECK, program))
    remembered.keep(tmp_path, "a", lacking)
    assert remembered.program(tmp_path, "a", lacking) == program
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0]
    remembered.forget(tmp_path, "a")
    assert not any(tmp_path.iterdir())


def test_the_logs_of_ended_instances_are_bounded_in_number_and_age(tmp_path, monkeypatch):
    monkeypatch.setattr(ended, "FOLDER", tmp_path / "ended")

    def end(service, key):
        (tmp_path / "log").write_text(f"of {key}")
        ended.keep(f"instance-{key}", service, "", tmp_path)

    for key in "abcde":
        end("web", key)
    assert [entry.key for entry in ended.ended("web")] == ["c", "d", "e"]
    assert Process("instance-e").read_log(100)[0] == "of e"
    for number in range(20):
        end(f"service-{number}", number)
    assert len(list(ended.FOLDER.iterdir())) == ended.MOST
    monkeypatch.setattr(ended, "KEPT_FOR", timedelta(0))
    ended.prune()
    assert not any(ended.FOLDER.iterdir())
