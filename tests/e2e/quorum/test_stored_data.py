"""The quorum's data as each release stored it, opened by today's etcd."""

import asyncio
import lzma
import tarfile
from datetime import timedelta
from ipaddress import IPv4Address

import pytest

from nodemesh.agent.features.quorum.etcd import Etcd
from nodemesh.lab import tools
from nodemesh.pki import certificates
from nodemesh.pki.authority import CLIENT, SERVER, Authority, host_names
from nodemesh.protocol.quorum import Lineage
from tests.support.releases import FOLDER, RELEASES
from tests.support.waiting import eventually

URL = "https://127.0.0.1:2379"


def unpack_data(samples, data):
    with tarfile.open(samples / "data.tar.xz") as archive:
        archive.extractall(data.parent)


def restore_snapshot(samples, data):
    snapshot = data.with_name("snapshot.db")
    snapshot.write_bytes(lzma.decompress((samples / "snapshot.db.xz").read_bytes()))
    etcd = Etcd(data.parent, IPv4Address("127.0.0.1"))
    asyncio.run(etcd.restore(snapshot, "a", data, Lineage("mesh", 2)))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("prepare", [unpack_data, restore_snapshot])
def test_its_keys_and_its_rights_are_there(rack, tmp_path, monkeypatch, release, prepare):
    monkeypatch.setenv("PATH", tools.search_path())
    prepare(FOLDER / release / "samples/quorum", tmp_path / "etcd")
    # The samples' own certificates expire. etcd knows a user only by the common name.
    authority, key = Authority.create("test"), certificates.new_key()
    names, lifetime = host_names(["127.0.0.1"]), timedelta(days=1)
    issued = authority.issue("client", key.public_key(), names, [CLIENT, SERVER], lifetime)
    (pair := tmp_path / "pair.pem").write_text(
        certificates.certificate_pem(issued) + certificates.key_pem(key)
    )
    (trust := tmp_path / "ca.crt").write_text(authority.pem)

    host = rack.bare("a")
    host.spawn(
        *("etcd", f"--data-dir={tmp_path}/etcd", "--force-new-cluster", "--client-cert-auth"),
        *(f"--listen-client-urls={URL}", f"--advertise-client-urls={URL}"),
        *(f"--cert-file={pair}", f"--key-file={pair}", f"--trusted-ca-file={trust}"),
    )
    etcdctl = [
        "etcdctl",
        f"--endpoints={URL}",
        f"--cert={pair}",
        f"--key={pair}",
        f"--cacert={trust}",
    ]
    assert eventually(lambda: host.run(*etcdctl, "get", "greeting")).stdout == "greeting\nhello\n"
    assert '"clusterID":"prod-eu"' in host.run(*etcdctl, "get", "/nodemesh/state").stdout
    assert "permission denied" in host.run(*etcdctl, "del", "/nodemesh/state", check=False).stderr
    assert " 3.5." in host.run("etcd", "--version").stdout
