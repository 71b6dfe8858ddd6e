"""After a later release ran on trial, this one can read every file, and has lost no key."""

import json
import shutil
from pathlib import Path

import pytest

from nodemesh import agent
from nodemesh.agent.core import last_good
from nodemesh.agent.upgrade import stored_files
from nodemesh.agent.upgrade.stored_files import Snapshot
from tests.support.project import RELEASE
from tests.support.releases import FOLDER

SAMPLES = FOLDER / RELEASE / "samples"
IDENTITY, KEYS, STATE = (f"var/lib/nodemesh/{n}.json" for n in ("identity", "wireguard", "state"))


class Disk:
    def __init__(self, root):
        self.root = shutil.copytree(SAMPLES / "a", root)
        self.snapshot = Snapshot(root / "upgrade", root)
        self.before = self.files()
        self.snapshot.take()

    def files(self):
        found = (path for top in ("var", "run") for path in (self.root / top).rglob("*.json"))
        return {str(path.relative_to(self.root)): json.loads(path.read_text()) for path in found}

    def write(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(json.dumps(content))

    def take_back(self):
        self.snapshot.restore_unreadable()
        once = self.files()
        self.snapshot.restore_unreadable()  # As after a power cut.
        assert self.files() == once
        return once


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "host")


@pytest.mark.parametrize("content", [{"version": 2, "all": "differs"}, ["no record"]])
def test_a_file_that_cannot_be_read_is_replaced_by_its_copy_and_kept_aside(disk, content):
    names = [name for name in disk.before if not name.endswith("zone.json")]  # It is rewritten.
    for name in [*names, "var/lib/nodemesh/deployments/new.json"]:
        disk.write(name, content)
    assert disk.take_back() == disk.before
    assert len(list((disk.root / "upgrade/unreadable").iterdir())) == len(names) + 1


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", [IDENTITY, KEYS])
def test_keys_and_certificates_from_the_trial_are_kept(disk, name, version):
    renewed = json.loads((SAMPLES / "app-1" / name).read_text())
    assert renewed != disk.before[name]
    disk.write(name, renewed | {"version": version})
    assert disk.take_back() == disk.before | {name: renewed}


def test_an_identity_that_is_gone_or_unusable_comes_back(disk):
    disk.write(IDENTITY, disk.before[IDENTITY] | {"version": 2, "key": "in another encoding"})
    assert disk.take_back() == disk.before
    disk.snapshot.take()
    (disk.root / IDENTITY).unlink()
    assert disk.take_back() == disk.before


def test_a_revision_from_the_trial_holds_only_if_this_release_can_read_it(disk):
    state = disk.files()[STATE]
    state["good"][0]["position"]["revision"] += 1
    disk.write(STATE, state)
    assert disk.take_back()[STATE] == state

    state["good"][0]["document"]["network"] = "of a later release"
    disk.write(STATE, state)
    assert disk.take_back() == disk.before
    assert last_good.load(disk.root / STATE).holds


def test_a_host_that_left_its_mesh_during_the_trial_stays_out(disk):
    for name in (STATE, KEYS):
        (disk.root / name).unlink()
    assert disk.take_back().keys() == disk.before.keys() - {STATE, KEYS}


def test_every_module_that_writes_a_versioned_file_has_its_format_listed():
    listed = {getattr(module, "__file__", None) for module in vars(stored_files).values()}
    package = Path(agent.__file__).parent
    writers = [p for p in package.rglob("*.py") if "versioned_files.write(" in p.read_text()]
    unlisted = {str(path.relative_to(package)) for path in writers if str(path) not in listed}
    # These two write the formats of their neighbours job.py and kept.py.
    assert {name for name in unlisted if not name.startswith("upgrade/")} == {
        "features/deployments/step.py",
        "workloads/storage/provisioning.py",
    }
