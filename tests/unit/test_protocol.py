"""Reading what others wrote: messages, stored formats and tokens."""

import contextlib
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.errors import NodemeshError, one_line
from nodemesh.pki import certificates, tokens
from nodemesh.pki.authority import SERVER, Authority, host_names
from nodemesh.protocol import codec, mesh, messages, parts

AUTHORITY = Authority.create("test")


def test_unknown_fields_are_ignored():
    data = b'{"type": "Inspected", "id": 3, "drift": ["x"], "fromTheFuture": {"a": [1]}}'
    assert messages.read_from_agent(data) == messages.Inspected(3, ("x",))


@given(st.binary(max_size=8), st.integers(0, 60))
def test_damage_to_a_message_gives_a_message_or_one_kind_of_error(junk, place):
    whole = codec.encode(messages.Applied(1, messages.Position("m", 2, "d"), error="e"))
    with contextlib.suppress(codec.MalformedError):
        assert isinstance(
            messages.read_from_agent(whole[:place] + junk + whole[place:]),
            messages.Applied | messages.Unreadable,
        )


@pytest.mark.parametrize("name", ["mesh0\nlink delete eth0", "mesh0\n", "-x", "a b", 'a"b', ""])
def test_an_agent_refuses_an_interface_name_that_is_more_than_a_name(name):
    network = {"cidr": "10.0.0.0/24", "workloadCidr": "10.1.0.0/16", "port": 1, "interface": name}
    with pytest.raises(codec.MalformedError, match="interface"):
        codec.from_document(network, mesh.Network)


def test_a_newer_stored_format_is_refused_and_not_taken_for_damage():
    with pytest.raises(codec.NewerFormatError, match="format version 2"):
        codec.decode_stored(b'{"version": 2, "shape": "new"}', messages.Issued, 1)


@given(st.text())
def test_any_text_becomes_one_printable_line(text):
    line = one_line(text, 20)
    assert line.isprintable()
    assert len(line) <= 20


def test_a_token_survives_white_space_and_keeps_its_secret_out_of_repr():
    token, secret = tokens.create(AUTHORITY.pem, "team", "web-1.eu", timedelta(hours=1))
    assert tokens.Token.parse(f"  {token.reveal()}\r\n") == token
    assert token.secret not in f"{token} {secret}"


@pytest.mark.parametrize("node", ["", "Web", "a/b", "a..b", "a\n", "x" * 64])
def test_a_token_is_made_only_for_a_name_that_a_node_can_have(node):
    with pytest.raises(NodemeshError, match="cannot name a Node"):
        tokens.create(AUTHORITY.pem, "team", node, timedelta(hours=1))


def test_an_unusable_authority_is_named_for_what_it_lacks():
    key = certificates.new_key()
    leaf = AUTHORITY.issue("x", key.public_key(), host_names(["x"]), [SERVER], timedelta(days=1))
    key_pem = certificates.key_pem(key)
    for pair, cause in {
        ("junk", key_pem): "not in PEM",
        (AUTHORITY.pem, "junk"): "not an unencrypted private key",
        (AUTHORITY.pem, key_pem): "does not belong",
        (certificates.certificate_pem(leaf), key_pem): "CA:TRUE",
    }.items():
        with pytest.raises(NodemeshError, match=cause):
            Authority.read(*pair)


@given(st.integers(0, 50_000) | st.integers(3995, 4001))
def test_a_message_of_any_length_survives_its_parts(length):
    message, joiner = codec.encode("+" * length), parts.Joiner()
    *early, last = map(joiner.take, parts.split(message))
    assert (any(early), last) == (False, message)
    assert joiner.take(b"{}") == b"{}"
