"""What a host is told to start, for a spec and the Secrets and ConfigMaps that it names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from nodemesh.api.program import ProgramSpec
from nodemesh.api.quantities import bytes_of, millicores_of
from nodemesh.planning.services import program
from nodemesh.planning.services.exposed import Exposed, Source
from nodemesh.protocol import codec
from nodemesh.protocol.programs import Limits, Program

SECRET, CONFIG_MAP = Source("Secret", "app"), Source("ConfigMap", "app")
ALL_OF_BOTH = [{"configMapRef": {"name": "app"}}, {"secretRef": {"name": "app"}}]


def spec(**fields):
    return ProgramSpec.model_validate({"command": ["run"], **fields})


def objects(secret=None, config_map=None):
    given_data = {SECRET: secret, CONFIG_MAP: config_map}
    return {source: Exposed(True, data) for source, data in given_data.items() if data is not None}


def test_a_released_spec_uses_only_what_a_released_agent_knows():
    built = program.build(spec(env=[{"name": "A", "value": "1"}]), {})
    assert built == Program(("run",), {"A": "1"})


def test_later_sources_override_earlier_ones_and_env_overrides_all():
    prefixed = {"configMapRef": {"name": "app"}, "prefix": "x."}
    env = [{"name": "c", "valueFrom": {"configMapKeyRef": {"name": "app", "key": "a"}}}]
    found = objects({"b": b"secret", "c": b"secret"}, {"a": b"1", "b": b"2"})
    built = program.build(spec(envFrom=[*ALL_OF_BOTH, prefixed], env=env), found)
    assert built.environment == {"a": "1", "b": "secret", "c": "1", "x.a": "1", "x.b": "2"}


def test_only_a_key_that_is_used_outdates_a_program():
    one_key = spec(volumes=[{"name": "v", "mountPath": "/v", "secret": "app", "key": "a"}])

    def sources(**data):
        return program.build(one_key, objects(data)).sources

    assert sources(a=b"1", b=b"1") == sources(a=b"1", b=b"2") != sources(a=b"2", b=b"1")


@pytest.mark.parametrize(
    ("found", "reason", "words"),
    [
        (objects({}), "ConfigMapUnavailable", "the ConfigMap app does not exist"),
        ({CONFIG_MAP: Exposed(False)}, "ConfigMapUnavailable", "kubectl label configmap app"),
        (objects({"key": b"\xff"}, {}), "SecretUnavailable", "UTF-8 text in key"),
        (objects({"key": b"a\0b"}, {}), "SecretUnavailable", "UTF-8 text in key"),
        (objects({f"k{n}": b"x" * 60_000 for n in range(40)}, {}), "SecretUnavailable", "2 MiB"),
    ],
)
def test_a_source_that_cannot_be_used_is_named(found, reason, words):
    problem = program.build(spec(envFrom=ALL_OF_BOTH), found)
    assert problem.reason == reason
    assert words in problem.message


@given(
    st.dictionaries(st.from_regex(r"[a-z][-._a-z0-9]{0,9}", fullmatch=True), st.binary()),
    st.from_regex(r"[ -<>-~]{1,20}", fullmatch=True),
    st.text(st.characters(codec="utf-8", exclude_characters="\0")),
)
def test_any_file_and_any_variable_arrive_whole(files, name, value):
    volumes = [{"name": "v", "mountPath": "/v/", "configMap": "app"}]
    asked = spec(volumes=volumes, env=[{"name": name, "value": value}])
    arrived = codec.decode(codec.encode(program.build(asked, objects(None, files))), Program)
    (mount,) = arrived.mounts
    assert (mount.path, mount.files, mount.kept) == ("/v", files, False)
    assert arrived.environment == {name: value}


def test_amounts_are_read_as_kubernetes_reads_them():
    assert [bytes_of(text) for text in ("64Mi", "1.5Gi", "2G", 5_000_000)] == [
        64 * 2**20,
        3 * 2**29,
        2 * 10**9,
        5_000_000,
    ]
    assert [millicores_of(text) for text in ("500m", "0.25", 2)] == [500, 250, 2000]
    limits = {"memory": "4Mi", "cpu": 1, "processes": 10}
    assert program.build(spec(resources={"limits": limits}), {}).limits == Limits(2**22, 1000, 10)


@pytest.mark.parametrize("limits", [{"memory": "512m"}, {"memory": 512}, {"memory": "1GB"}])
def test_a_slip_in_an_amount_gets_an_example(limits):
    with pytest.raises(ValidationError, match="such as 256Mi"):
        spec(resources={"limits": limits})
