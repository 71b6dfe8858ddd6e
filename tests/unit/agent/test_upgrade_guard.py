"""The guard on real files, with a model of systemd, and a power cut at each of its steps."""

import asyncio
import contextlib
import itertools
import os
from functools import partial

import pytest
from msgspec.structs import replace

from nodemesh.agent.connection import proxy
from nodemesh.agent.install import installation, joining
from nodemesh.agent.linux import init
from nodemesh.agent.upgrade import guard, guard_unit, record, trial
from nodemesh.agent.upgrade.stored_files import Snapshot
from nodemesh.protocol.upgrades import Attempt

OLD, NEW = "0" * 12, "1" * 12
READABLE, UNREADABLE = '{"version": 1}', '{"version": 2}'


class PowerCut(BaseException):
    pass


class Server:
    """Its new agent writes a file in a later format, and then does as `behaviour` says."""

    def __init__(self, root, patch, behaviour):
        self.behaviour, self.running, self.steps_left = behaviour, OLD, float("inf")
        self.file, self.unit = root / "var/lib/nodemesh/machine.json", root / "unit"
        self.file.parent.mkdir(parents=True)
        self.file.write_text(READABLE)
        self.unit.touch()
        paths = {
            installation: {
                "HOME": "",
                "COMMAND": "bin",
                "_CURRENT": "current",
                "_PREVIOUS": "last",
            },
            record: {"FOLDER": "upgrade", "_FILE": "upgrade/record.json"},
            trial: {"_FILE": "trial.json"},
            guard_unit: {"_FILE": "unit", "_LINK": "link"},
        }
        for module, names in paths.items():
            for name, path in names.items():
                patch.setattr(module, name, root / path)
        patch.setattr(guard, "_SNAPSHOT", Snapshot(root / "upgrade", root))
        patch.setattr(guard, "_output", lambda _: asyncio.sleep(0, ""))
        patch.setattr(init, "systemctl", self.systemctl)
        patch.setattr(os, "fsync", lambda _: self.step())
        for release in (OLD, NEW):
            installation.release_folder(release).mkdir()
        installation.switch_to(installation.release_folder(OLD))
        record.write(record.Record(1, Attempt("a", "9", NEW, "trying"), OLD, 0, "https://gateway"))

    def step(self):
        self.steps_left -= 1
        if self.steps_left < 0:
            raise PowerCut

    async def systemctl(self, verb, *_):
        self.step()
        if verb == "stop":
            self.running = None
        elif verb == "start" and self.running is None:
            self.running = installation.current().suffix[1:]
            self.start_agent()
        state = "auto-restart" if self.behaviour == "crashes" else "running"
        return f"SubState={state}\nNRestarts=0\nExecMainStatus=1\nStatusText=\n"

    def start_agent(self):
        if self.running == OLD:
            assert self.file.read_text() == READABLE
            return
        self.file.write_text(UNREADABLE)
        if self.behaviour in ("passes", "cannot connect"):
            trial._tell("" if self.behaviour == "passes" else "it is not connected")

    def run_guard(self, steps=float("inf")):
        """Return whether it came to its end."""
        self.steps_left = steps
        with contextlib.suppress(PowerCut):
            asyncio.run(guard.run())
            return True
        self.running = None
        trial.forget()
        return False


@pytest.mark.parametrize(
    ("behaviour", "end"), [("passes", "done"), ("crashes", "rolledBack"), ("hangs", "rolledBack")]
)
def test_a_power_cut_at_any_step_leaves_a_release_that_works(tmp_path, monkeypatch, behaviour, end):
    stages = set()
    for steps in itertools.count():
        server = Server(tmp_path / str(steps), monkeypatch, behaviour)
        finished = server.run_guard(steps)
        if not finished:  # The power also fails during the next boot.
            server.run_guard(steps % 7)
            server.run_guard()
        stages.add(stage := record.read().attempt.stage)
        assert server.running == installation.current().suffix[1:]
        assert server.running == (NEW if stage == "done" else OLD)
        assert installation.release_folder(OLD).exists()
        assert not server.unit.exists()
        if finished:
            break
    assert (stage, stages) == (end, {end, "interrupted"})


@pytest.mark.parametrize(("away", "end"), [(True, "interrupted"), (False, "rolledBack")])
def test_a_release_is_not_blamed_for_a_gateway_that_is_away(tmp_path, monkeypatch, away, end):
    server = Server(tmp_path, monkeypatch, "cannot connect")
    monkeypatch.setattr(guard, "_gateway_is_away", lambda _: asyncio.sleep(0, away))
    server.run_guard()
    attempt = record.read().attempt
    assert (server.running, attempt.stage) == (OLD, end)
    assert "did not connect" in attempt.message


def test_proxy_settings_in_a_later_format_do_not_end_the_guard(tmp_path, monkeypatch):
    server = Server(tmp_path, monkeypatch, "cannot connect")
    monkeypatch.setattr(proxy, "settings", partial(proxy.settings, {}, server.file))
    server.run_guard()
    assert (server.running, record.read().attempt.stage) == (OLD, "rolledBack")


@pytest.mark.parametrize("by_hand", [NEW, "2" * 12])
def test_a_release_installed_by_hand_outlasts_a_guard_that_was_stopped(
    tmp_path, monkeypatch, by_hand
):
    server = Server(tmp_path, monkeypatch, "hangs")
    record.write(replace(record.read(), begun=True))
    installation.release_folder(by_hand).mkdir(exist_ok=True)
    installation.switch_to(installation.release_folder(by_hand))
    server.running = by_hand
    joining.settle(replaced=installation.release_folder(NEW))
    assert installation.release_folder(OLD).exists()  # The guard runs from it.
    server.run_guard()
    assert server.running == installation.current().suffix[1:] == by_hand
    assert "by hand" in record.read().attempt.message
    assert not server.unit.exists()


@pytest.mark.parametrize(
    ("moments", "passes"),
    [
        (["fine"] * 3 + ["applying"], True),
        (["applying"], False),
        (["fine"] * 3 + ["broken"], False),
    ],
)
def test_frequent_revisions_do_not_fail_a_trial(tmp_path, monkeypatch, moments, passes):
    monkeypatch.setattr(trial, "_FILE", tmp_path / "trial.json")
    script = moments * 50

    async def next_moment(_):
        del script[0]

    monkeypatch.setattr(asyncio, "sleep", next_moment)
    with contextlib.suppress(IndexError):  # The time is up.
        asyncio.run(
            trial.undergo(
                lambda: "drift" if script[0] == "broken" else None, lambda: script[0] == "applying"
            )
        )
    assert (trial.read().problem == "") == passes
