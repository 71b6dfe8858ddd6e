"""The backup's encrypted file. Each use of a passphrase takes a second or two, by design."""

import contextlib
import unicodedata
from unittest.mock import AsyncMock

import pyrage
import pytest
from msgspec.structs import replace

from nodemesh.cli import backup as cli
from nodemesh.errors import NodemeshError
from nodemesh.kube import client
from nodemesh.kube.backup import archive, contents
from tests.support.backups import BACKUP, record
from tests.support.recovery import PASSPHRASE, with_passphrase
from tests.support.team import nodemesh, one_line_error


@pytest.fixture(scope="module")
def encrypted():
    return archive.encrypt(BACKUP, PASSPHRASE)


@pytest.fixture
def file(encrypted, tmp_path):
    (tmp_path / "backup.age").write_bytes(encrypted)
    return tmp_path / "backup.age"


def test_the_passphrase_opens_it_also_from_a_file_saved_on_windows(file, tmp_path):
    assert b"private words" not in file.read_bytes()
    typed = unicodedata.normalize("NFD", f"{PASSPHRASE} \r\n")  # `echo` leaves that space there.
    (tmp_path / "typed").write_bytes(typed.encode("utf-8-sig"))
    done = nodemesh("restore", file, "--check", "--passphrase-file", tmp_path / "typed")
    assert "saved at 2026-03-01 02:30 UTC" in done.stdout, done.stderr


def test_a_wrong_passphrase_is_named(file):
    said = one_line_error(with_passphrase("restore", file, "--check", passphrase="a guess"))
    assert "the passphrase is wrong" in said


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "damaged or cut short"),
        (lambda data: data[:60], "damaged or cut short"),
        (lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:], "damaged or cut short"),
        (lambda _: b"", "not a file that `nodemesh backup` made"),
        (lambda _: b'{"kind": "List"}', "not a file that `nodemesh backup` made"),
        (lambda _: pyrage.passphrase.encrypt(b'{"version": 2}', PASSPHRASE), "format version 2"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_before_a_cluster_is_looked_for(file, damage, cause):
    file.write_bytes(damage(file.read_bytes()))
    done = with_passphrase("restore", file, "--kubeconfig", file.with_name("none"))
    assert cause in one_line_error(done)


def test_a_backup_spares_an_earlier_file_and_needs_a_good_passphrase(file, encrypted):
    nowhere = ("--kubeconfig", file.with_name("none"))
    assert "--overwrite" in one_line_error(with_passphrase("backup", file, *nowhere))
    weak = with_passphrase("backup", file, "--overwrite", *nowhere, passphrase="short")
    assert "at least 12 characters" in one_line_error(weak)
    unasked = nodemesh("backup", file, "--overwrite", *nowhere, stdin="")
    assert "--passphrase-file" in one_line_error(unasked)
    assert file.read_bytes() == encrypted


def test_only_a_backup_with_hosts_replaces_an_earlier_file(file, encrypted, monkeypatch):
    with_host = replace(BACKUP, records=(record("node", "a", identity="key"),))
    monkeypatch.setattr(client, "connect", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(contents, "take", AsyncMock(side_effect=[BACKUP, with_host]))
    (typed := file.with_name("typed")).write_text(PASSPHRASE)
    with pytest.raises(NodemeshError, match="no host is enrolled"):
        cli.backup(file, typed, overwrite=True)
    assert file.read_bytes() == encrypted
    cli.backup(file, typed, overwrite=True)
    assert archive.decrypt(file.read_bytes(), PASSPHRASE, file) == with_host
