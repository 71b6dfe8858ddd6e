"""Python 3.13 refuses certificates that Go, and so kubectl, accepts."""

import asyncio
import base64
import contextlib
import json
import os
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from yarl import URL

from tests.support import python313, simulated
from tests.support.project import ROOT, released, run
from tests.support.team import one_line_error

NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")

# Each kind of certificate that nodemesh issues is checked by both ends of a handshake.
HANDSHAKES = """
import contextlib, ssl, sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from cryptography import x509
from nodemesh import syscalls
from nodemesh.pki import certificates, tls
from nodemesh.pki.authority import CLIENT, SERVER, Authority, host_names

def strict(purpose, trusted):
    context = ssl.create_default_context(purpose, cadata=trusted)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.verify_mode = ssl.CERT_REQUIRED
    return context

def present(context, authority, names, usages):
    key = certificates.new_key()
    issued = authority.issue("a", key.public_key(), names, usages, timedelta(days=1))
    tls.present(context, authority.chain(issued), certificates.key_pem(key))
    return context

def shake(server, client):
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname="mesh.test"), server.wrap_bio(up, down, True)
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    assert all(end.getpeercert() for end in ends)

syscalls.supply_missing()
hosts = host_names(["mesh.test", "10.240.0.1"])
node_uri = getattr(certificates, "node_uri", None) or certificates.node_name  # As released.
gateway, agent = (hosts, [SERVER]), ([node_uri("team", "a")], [CLIENT])
member = [*hosts, x509.UniformResourceIdentifier("spiffe://mesh/web")], [CLIENT, SERVER]
old = Authority.create("nodemesh gateway")
new = replace(Authority.create("the next authority"), predecessor=old)
for issuer, ends in (old, (gateway, agent)), (old, (member, member)), (new, (gateway, agent)):
    server = present(strict(ssl.Purpose.CLIENT_AUTH, old.pem), issuer, *ends[0])
    shake(server, present(strict(ssl.Purpose.SERVER_AUTH, old.pem), issuer, *ends[1]))

supplied = Authority.read(Path("ca.crt").read_text(), Path("ca.key").read_text())
server = present(tls.server_context(supplied.pem), supplied, *gateway)
shake(server, present(tls.client_context(supplied.pem), supplied, *agent))
print(certificates.__file__)
"""


def certificate(folder, name, *extensions, issuer=None):
    """As MicroK8s makes them: with openssl, and with no key usage."""
    signer = ("-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key") if issuer else ()
    files = ("-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt")
    more = [f"-addext={extension}" for extension in extensions]
    run("openssl", "req", "-x509", *NEW_KEY, *files, *signer, *more, cwd=folder)
    return folder / f"{name}.crt"


def python(*arguments, version=python313.PYTHON, source=ROOT, cwd=None):
    assert python313.is_current(), "run `make setup-dev`"
    return subprocess.run(
        [version, "-B", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(source / "operator")},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.fixture
def api_under(lab, tmp_path):
    """Puts the lab's API behind a certificate from an issuer, and returns a kubeconfig's path."""
    api = URL(f"https://{lab.site.forwarded('api')}")
    inner = ssl.create_default_context(cafile=lab.control_plane.authority_file)
    servers = []

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection(api.host, api.port, ssl=inner)
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    def serve(issuer, trusted):
        extensions = ("basicConstraints=CA:FALSE", "subjectAltName=IP:127.0.0.1")
        outer = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        outer.load_cert_chain(
            certificate(tmp_path, "api", *extensions, issuer=issuer), tmp_path / "api.key"
        )
        servers.append(simulated.run(asyncio.start_server(relay, "127.0.0.1", 0, ssl=outer)))
        config = json.loads(lab.control_plane.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {
            "server": f"https://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}",
            "certificate-authority-data": base64.b64encode(trusted.read_bytes()).decode(),
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        return tmp_path / "kubeconfig"

    yield serve
    for server in servers:
        server.get_loop().call_soon_threadsafe(server.close)


def list_tokens(kubeconfig, **options):
    return python("-m", "nodemesh", "token", "list", "--kubeconfig", kubeconfig, **options)


def test_python_3_13_reaches_a_cluster_whose_authority_lacks_a_key_usage(api_under, tmp_path):
    authority = certificate(tmp_path, "ca")
    kubeconfig = api_under("ca", authority)
    run("kubectl", "--kubeconfig", kubeconfig, "get", "--raw=/readyz")
    server = json.loads(kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
    by_default = (
        "import http.client as h, ssl, sys; tls = ssl.create_default_context(cafile=sys.argv[2]); "
        "h.HTTPSConnection(sys.argv[1], context=tls).connect()"
    )
    assert "key usage" in python("-c", by_default, URL(server).authority, authority).stderr

    done = list_tokens(kubeconfig)
    assert done.returncode == 0, done.stderr
    stranger = api_under("ca", certificate(tmp_path, "another"))
    assert "certificate verify failed" in one_line_error(list_tokens(stranger))


def test_a_kubeconfig_may_name_an_intermediate_authority_alone(api_under, tmp_path):
    certificate(tmp_path, "root")
    kubeconfig = api_under("ca", certificate(tmp_path, "ca", issuer="root"))
    run("kubectl", "--kubeconfig", kubeconfig, "get", "--raw=/readyz")
    done = list_tokens(kubeconfig, version=sys.executable)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("made_by", ["the checkout", "the release"])
def test_our_own_certificates_pass_the_strict_checks(tmp_path, made_by):
    source = released(tmp_path) if made_by == "the release" else ROOT
    certificate(tmp_path, "ca")
    done = python("-c", HANDSHAKES, source=source, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout).is_relative_to(source)
