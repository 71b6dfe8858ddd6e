"""Who may become a node, and who may not."""

import json
import ssl
from dataclasses import replace
from datetime import timedelta

import msgspec.structs
import pytest

from nodemesh.agent.connection.gateway import RefusedError, UnreachableError
from nodemesh.pki import certificates
from nodemesh.pki.authority import CLIENT, Authority
from nodemesh.pki.tokens import Token, secret_name
from nodemesh.protocol import messages
from tests.support import simulated
from tests.support.team import one_line_error
from tests.support.waiting import eventually


def refusal(agent, token):
    with pytest.raises(RefusedError) as refused:
        agent.enroll(token)
    return str(refused.value)


def test_a_token_from_the_command_line_enrolls_once_and_can_be_revoked(team):
    first, second = (Token.parse(team.cli("token", "create", "--node", n).stdout) for n in "ab")
    listing = team.cli("token", "list").stdout
    assert {tuple(row.split()[:2]) for row in listing.splitlines()[1:]} == {
        (first.id, "a"),
        (second.id, "b"),
    }

    team.stranger("a").enroll(first)
    assert "already used" in refusal(team.stranger("a"), first)
    assert team.cli("token", "revoke", second.id).returncode == 0
    assert "unknown or was revoked" in refusal(team.stranger("b"), second)
    assert "no such token" in one_line_error(team.cli("token", "revoke", second.id))


def test_a_wrong_or_expired_token_is_refused(team):
    wrong = replace(team.token("a"), secret="0" * 48)
    assert "unknown" in refusal(team.stranger("a"), wrong)
    assert "expired" in refusal(team.stranger("a"), team.token("a", timedelta(seconds=-1)))


def test_a_spent_token_stays_spent_after_a_restart_and_the_nodes_deletion(team, control):
    token = team.token("a")
    team.stranger("a").enroll(token)
    team.add_node("a")
    team.wait_node("a", "Unassigned")
    team.delete("nodes", "a")
    control.restart_operator()
    assert "already used" in refusal(team.stranger("a"), token)


def test_a_host_whose_answer_was_lost_may_ask_again(team):
    token, agent = team.token("a"), team.stranger("a")
    agent.enroll(token)
    identity = agent.credentials.identity
    request = certificates.signing_request(certificates.read_key(identity.key))
    again = messages.EnrollRequest(token.reveal(), request)
    assert b"CERTIFICATE" in simulated.run(
        agent.gateway.call(identity.tls, messages.ENROLL_PATH, again)
    )


def test_a_token_enrolls_only_in_its_own_namespace(teams):
    ours, theirs = teams(), teams()
    (a,) = ours.simulated_mesh("a")
    token = theirs.token("a")
    secret = theirs.get("secrets", secret_name(token.id))
    secret["metadata"] = {"name": secret["metadata"]["name"]}
    ours.kube.call("POST", "secrets", ours.namespace, body=secret)
    assert "unknown" in refusal(ours.stranger("a"), replace(token, namespace=ours.namespace))

    intruder = theirs.stranger("a")
    intruder.enroll(token)
    intruder.connect()
    theirs.add_node("a")
    theirs.wait_node("a", "Unassigned", Reachable="True")
    assert intruder.commands() == a.commands() == []
    assert a.connections == 1


def test_a_gateway_that_does_not_match_the_token_never_sees_it(team):
    token = team.token("a")
    assert "not the gateway" in refusal(team.stranger("a"), replace(token, authority="0" * 64))


def test_a_foreign_certificate_or_none_is_refused(team):
    (a,) = team.simulated_mesh("a")
    real, names = a.credentials.identity, [certificates.node_uri(team.namespace, "a")]
    key = certificates.read_key(real.key).public_key()
    forged = Authority.create("nodemesh gateway").issue(
        "a", key, names, [CLIENT], timedelta(days=1)
    )
    foreign = msgspec.structs.replace(real, certificate=certificates.certificate_pem(forged))

    with pytest.raises(UnreachableError):
        simulated.run(a.gateway.call(foreign.tls, messages.CONNECT_PATH))
    with pytest.raises(RefusedError, match="needs a client certificate"):
        simulated.run(a.gateway.call(False, messages.CONNECT_PATH))
    assert a.connections == 1


def test_one_node_cannot_speak_for_another(team):
    a, b = team.simulated_mesh("ab")
    b.name = "a"
    b.restart()
    assert eventually(lambda: b.refusal) == "the certificate of b cannot speak for a"
    assert a.connections == 1


def test_a_key_that_another_member_holds_is_refused(team):
    (m,) = team.simulated_mesh("m")
    thief = team.agent("a")
    thief.public_key = m.public_key
    thief.connect()
    team.add_node("a")
    eventually(lambda: "key belongs to m" in team.node("a").get("error", ""))
    assert m.commands() == thief.commands() == []


def test_the_first_of_two_hosts_with_one_identity_keeps_it(team):
    (a,) = team.simulated_mesh("a")
    clone = team.stranger("a")
    clone.credentials = a.credentials
    clone.connect()
    assert "another host is connected" in eventually(lambda: clone.refusal)
    assert (a.connections, clone.connections) == (1, 0)


def test_a_new_token_gives_the_name_and_address_to_a_new_host(team):
    a, old = team.simulated_mesh("ab")
    address = team.node("b")["address"]
    new = team.agent("b").connect()
    team.wait_node("b", "Converged", publicKey=new.public_key, address=address)
    assert "another host enrolled" in eventually(lambda: old.refusal)
    eventually(lambda: a.document["members"]["b"]["publicKey"] == new.public_key)


def test_the_gateways_certificate_renews_by_itself(lab, team, control):
    control.restart_operator(certificate_lifetime="6s")
    host, port = lab.site.forwarded("gateway").split(":")

    def presented():
        return certificates.read_certificate(ssl.get_server_certificate((host, int(port))))

    first = presented()
    eventually(
        lambda: presented().not_valid_after_utc > first.not_valid_after_utc + timedelta(seconds=6)
    )
    assert team.agent("a").credentials.identity.node == "a"


def test_no_token_is_stored_or_logged(lab, team):
    token = team.token("a")
    team.stranger("a").enroll(token)
    refusal(team.stranger("a"), token)
    stored = [team.list("secrets"), team.kube.call("GET", "configmaps", "nodemesh-system")]
    assert token.secret not in json.dumps(stored) + lab.operator.process.log.read_text()
    assert team.get("secrets", secret_name(token.id))["data"].keys() == {
        "version",
        "hash",
        "node",
        "expires",
    }
