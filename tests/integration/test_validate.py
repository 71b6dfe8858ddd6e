"""`nodemesh validate` and kubectl with the API server, given the same files."""

import json
import re

from nodemesh.manifests import files
from nodemesh.manifests.objects import Manifest
from tests.support.manifests import METADATA, REFUSED, TYPED
from tests.support.project import ROOT
from tests.support.team import manifest

HEAD = "apiVersion: nodemesh.io/v1alpha1\nkind: NodeCluster\nmetadata:\n  name: NAME\n"
PLAIN = f"{HEAD}spec: {{environment: a}}\n"
JSON = json.dumps(manifest("NodeCluster", "NAME", {"network": {"port": 80.0}}), indent="\t")
EXAMPLE = (ROOT / "deploy/examples/fleet.yaml").read_text().split("---\n")[0]

CORPUS = [
    *((f"{HEAD}spec:\n  {line}\n", "utf-8") for line in TYPED),
    *((f"{HEAD}  {line}\n", "utf-8") for line in METADATA),
    *((json.dumps(manifest(kind, "NAME", spec)), "utf-8") for kind, spec, _ in REFUSED),
    *((text, code) for text in (PLAIN, JSON) for code in ("utf-8", "utf-8-sig", "utf-16")),
    (f"# caf\xe9\n{PLAIN}", "cp1252"),
    (PLAIN, "utf-16-le"),
    (EXAMPLE.replace("name: prod", "name: NAME"), "utf-8"),
    (f"---\n# nothing\n--- # here\n{PLAIN}...\n---\n".replace("\n", "\r\n"), "utf-8"),
    (f'{{"apiVersion": "v1", "kind": "List", "items": [{JSON}]}}', "utf-8"),
    ("{apiVersion: nodemesh.io/v1alpha1, kind: NodeCluster, metadata: {name: NAME}}", "utf-8"),
    (PLAIN.replace("  name", "\tname"), "utf-8"),
    (PLAIN.replace("NAME", "NAME_"), "utf-8"),
    (PLAIN.replace("NAME", "NAME" + "x" * 63), "utf-8"),
    (PLAIN.replace("v1alpha1", "v1"), "utf-8"),
    (PLAIN.replace("spec", "specs"), "utf-8"),
]


def test_both_accept_the_same_files_and_read_the_same_values(team, tmp_path):
    for number, (text, encoding) in enumerate(CORPUS):
        data = text.replace("NAME", f"case-{number}").encode(encoding)
        (tmp_path / f"{number}.yaml").write_bytes(data)
    # kubectl prints the stored objects only if all are accepted, so it is asked twice.
    apply = ["apply", "--dry-run=server"]
    passed = re.findall(r"/case-(\d+)", team.kubectl(*apply, "-f", tmp_path, check=False).stdout)
    done = team.kubectl(*apply, "-ojson", *(f"-f{tmp_path}/{number}.yaml" for number in passed))
    accepted = {item["metadata"]["name"]: item for item in json.loads(done.stdout)["items"]}
    assert 30 < len(accepted) < len(CORPUS) - len(REFUSED)

    disagreements = []
    for number, case in enumerate(CORPUS):
        found, *_ = files.read([str(tmp_path / f"{number}.yaml")], team.namespace)
        good = isinstance(found, Manifest) and not found.validation.faults
        body = accepted.get(f"case-{number}")
        stored = body and found.kind.model_validate(body) if good else None
        ours = good and (found.resource.spec, found.resource.metadata.labels)
        theirs = (stored.spec, stored.metadata.labels) if stored else bool(body)
        if ours != theirs or good != bool(body):
            disagreements.append(f"{case}: ours {good}; the server's {body}")
    assert not disagreements, "\n".join(disagreements)
