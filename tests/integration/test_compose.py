"""What `nodemesh import compose` prints, given to kubectl and the API server."""

import json

from tests.support.team import manifest


def test_an_imported_cluster_is_created_but_replaces_none(team):
    def apply(name, spec, *flags):
        text = json.dumps(manifest("NodeCluster", name, spec))
        return team.kubectl("apply", *flags, "-f-", stdin=text, check=False)

    imported = {"createOnly": True, "firewall": {"rules": []}}
    assert apply("own", {"environment": "prod"}).returncode == 0
    before = team.get("nodeclusters", "own")["spec"]
    for flags in ((), ("--server-side", "--force-conflicts")):
        assert "--merge-into" in apply("own", imported, *flags).stderr
    assert team.get("nodeclusters", "own")["spec"] == before

    assert [apply("new", imported).returncode for _ in range(2)] == [0, 0]
    team.wait("nodeclusters", "new")
    assert "remove createOnly" in apply("new", imported | {"environment": "prod"}).stderr
    assert apply("new", {"environment": "prod"}).returncode == 0
