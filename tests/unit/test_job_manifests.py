"""What `nodemesh validate` and `nodemesh render` say of NodeJobs."""

import json

import pytest
import yaml

from tests.support.team import manifest, nodemesh

RULE = {"name": "r", "from": {"jobs": ["backup"]}, "to": {"all": True}}


def files(tmp_path, name="backup", **spec):
    objects = [
        manifest("NodeCluster", "mesh", {"firewall": {"rules": [RULE]}}),
        manifest("Node", "a", {"cluster": "mesh"}),
        manifest("NodeService", "db", {"cluster": "mesh", "command": ["db"]}),
        manifest("NodeJob", name, {"cluster": "mesh", "command": ["dump"], **spec}),
    ]
    (file := tmp_path / "all.yaml").write_text(yaml.dump_all(objects))
    return file


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"schedule": "3 * *"}, "spec.schedule: needs five fields"),
        ({"schedule": "@daily", "timeZone": "Berlin"}, "did you mean Europe/Berlin?"),
        ({"service": "database"}, "spec.service: there is no NodeService database"),
        ({"service": "db"}, "from.jobs: backup has the rules of db"),
        ({"name": "nightly"}, "from.jobs: there is no NodeJob backup"),
        ({"placement": {"pools": ["typo"]}}, "spec.placement.pools: there is no pool typo"),
        (
            {"env": [{"name": f"V{n}", "value": "x" * 30_000} for n in range(20)]},
            "limit is 500,000",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, spec, words):
    done = nodemesh("validate", files(tmp_path, **spec))
    assert (done.returncode, words in done.stdout + done.stderr) == (1, True), done


@pytest.mark.parametrize("schedule", ["*/5 * * * *", "* * * * *", "@daily"])
def test_a_schedule_that_lacks_its_quotes_gets_a_hint(tmp_path, schedule):
    file = files(tmp_path, schedule="HERE")
    file.write_text(file.read_text().replace("HERE", schedule))
    done = nodemesh("validate", file)
    assert "in quotes" in done.stdout + done.stderr


def test_the_state_lists_a_schedule_and_no_command(tmp_path):
    state = json.loads(nodemesh("render", files(tmp_path, schedule="@daily")).stdout)
    assert state["jobs"] == {"backup": {"schedule": "@daily", "suspend": False}}
