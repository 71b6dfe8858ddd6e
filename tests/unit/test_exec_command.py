"""What `nodemesh exec` refuses before it asks anyone, and what is recorded of a command."""

import pytest

from nodemesh.cli import plugin
from nodemesh.controllers.streams.exec import recorded_name
from tests.support.team import nodemesh, one_line_error


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        (["PASSWORD=hunter2", "psql"], "env NAME=VALUE"),
        (["psql -p hunter2"], "sh -c"),
        ([""], "must name a program"),
        (["echo", "x" * 70_000], "standard input"),
        (["echo", "\udcff"], "not valid UTF-8"),
    ],
)
def test_a_mistaken_command_is_refused_with_its_remedy(command, remedy):
    said = one_line_error(nodemesh("exec", "--kubeconfig=/dev/null", "db", "--", *command))
    assert remedy in said
    assert "hunter2" not in said


def test_a_service_that_is_named_as_for_kubectl_is_refused_with_its_remedy():
    done = nodemesh("exec", "--kubeconfig=/dev/null", "nodeservice/db", "--", "id")
    assert "`kubectl get nodeservices`" in one_line_error(done)


def test_a_command_line_in_the_place_of_a_program_is_not_recorded():
    assert recorded_name("/usr/bin/psql") == "/usr/bin/psql"
    assert recorded_name("/usr/bin/psql -p\nhunter2") == "/usr/bin/psql..."


def test_kubectls_flags_never_become_arguments_of_the_command():
    moved = plugin.move_global_options(["-n", "shop", "exec", "db", "--", "head", "--", "x"])
    assert moved == ["exec", "db", "-n", "shop", "--", "head", "--", "x"]
