"""The join line as text: what a shell makes of it."""

import subprocess
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.cli import join_line
from nodemesh.errors import NodemeshError
from nodemesh.pki import tokens
from nodemesh.pki.authority import Authority
from nodemesh.protocol.steps import Permission

PEM = Authority.create("test").pem
TOKEN, _ = tokens.create(PEM, "default", "a", timedelta(hours=1))
# It stands in for curl, and delivers a join script that shows what it was given.
CURL = """#!/bin/sh
echo "$*"
echo 'echo "$*"; cat ca token' > join
"""


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("gateway", ["https://mesh.example.com", "https://[2001:db8::1]:8443"])
def test_the_script_gets_the_authority_and_the_token_as_files(tmp_path, shell, gateway):
    (tmp_path / "curl").write_text(CURL)
    (tmp_path / "curl").chmod(0o755)
    (scratch := tmp_path / "scratch").mkdir()
    line = join_line.compose(gateway, PEM, TOKEN, [Permission.SERVICES], check=False)
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "TMPDIR": str(scratch)}
    printed = subprocess.check_output([shell], input=line, env=variables, text=True)
    fetch, arguments, files = printed.split("\n", 2)
    assert fetch.endswith(f" {gateway}/v1/bundles/join.sh")
    assert arguments == f"{gateway} ca --allow services --token-file token --no-check"
    assert files == f"{PEM}{TOKEN.reveal()}\n"
    assert list(scratch.iterdir()) == []


@given(st.text(), st.text())
def test_no_gateway_can_add_to_the_command(before, after):
    try:
        url = join_line.gateway_url(f"https://{before}host{after}")
    except NodemeshError as error:
        assert "must look like https://HOST:PORT" in str(error)  # noqa: PT017
    else:
        assert not set(url) & set("\"'`$\\;&|<>(){}!# \t\r\n")


def test_a_gateway_may_be_pasted_with_a_slash_and_a_line_end():
    assert join_line.gateway_url(" https://mesh.test:8443/\r\n") == "https://mesh.test:8443"
