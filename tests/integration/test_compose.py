"""What `nodemesh import compose` prints, given to kubectl and the API server."""

import base64
import json

from tests.support.team import manifest, nodemesh, one_line_error

COMPOSE = """
services:
  web:
    image: web
    environment: {A: no, B: 22:22, C: 0755, D: 1e3, E: y, PASSWORD: 1e3}
    volumes: [./logo.png:/logo.png:ro]
    mem_limit: 64m
    depends_on: {migrate: {condition: service_completed_successfully}}
  migrate: {image: web, command: migrate}
"""


def test_the_output_is_stored_as_written_and_replaces_no_cluster(team, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / "logo.png").write_bytes(b"\x89PNG")

    def imported(cluster, project="shop"):
        flags = ("--cluster", cluster, "--project-name", project)
        return nodemesh("import", "compose", tmp_path, *flags).stdout

    def apply(text, *flags):
        return team.kubectl("apply", *flags, "-f-", stdin=text, check=False)

    assert apply(json.dumps(manifest("NodeCluster", "own", {"environment": "a"}))).returncode == 0
    before, cluster = team.get("nodeclusters", "own")["spec"], imported("own").split("---\n")[0]
    for flags in ((), ("--server-side", "--force-conflicts")):
        assert "--merge-into" in apply(cluster, *flags).stderr
    assert team.get("nodeclusters", "own")["spec"] == before
    team.wait("nodeclusters", "own")
    (tmp_path / "cluster.yaml").write_text(cluster)
    assert "--merge-into" in one_line_error(team.cli("plan", tmp_path / "cluster.yaml"))

    text = imported("new")
    assert [apply(text).stderr for _ in range(2)] == ["", ""]
    team.wait("nodeclusters", "new")
    variables = team.get("nodeservices", "web")["spec"]["env"]
    assert [variable["value"] for variable in variables] == ["no", "22:22", "0755", "1e3", "y"]
    assert base64.b64decode(team.get("secrets", "shop-web-env")["data"]["PASSWORD"]) == b"1e3"
    logo = team.get("configmaps", "shop-logo-png")["binaryData"]["logo.png"]
    assert base64.b64decode(logo) == b"\x89PNG"
    assert team.get("nodejobs", "migrate")["spec"]["args"] == ["migrate"]

    # It takes edits, by Git or by hand, but not the import of another project.
    edited = text.replace("importedFrom: shop", "importedFrom: shop\n  environment: a")
    assert apply(edited).returncode == 0
    assert apply(edited.replace("environment: a", "clusterID: b"), "--server-side").returncode == 0
    team.edit_cluster("new", suspend=True)
    assert "--merge-into" in apply(imported("new", "blog").split("---\n")[0]).stderr
    team.edit_cluster("new", importedFrom=None)
    assert "--merge-into" in apply(text).stderr
