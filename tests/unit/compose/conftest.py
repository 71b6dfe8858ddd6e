"""Imports a project that a test writes."""

from dataclasses import dataclass

import pytest
import yaml

from nodemesh.compose.conversion import convert
from nodemesh.compose.reading.project import load


@dataclass
class Imported:
    public: str
    objects: list
    notes: list
    rules: list

    def named(self, name):
        (found,) = (each for each in self.objects if each["metadata"]["name"] == name)
        return found

    def spec(self, name="web"):
        return self.named(name)["spec"]

    def env(self, name="web"):
        spec = self.spec(name)
        secrets = [self.named(entry["secretRef"]["name"]) for entry in spec.get("envFrom", ())]
        private = {key: value for each in secrets for key, value in each["stringData"].items()}
        return private | {entry["name"]: entry["value"] for entry in spec.get("env", ())}

    def mounts(self, name="web"):
        return {volume["mountPath"]: volume for volume in self.spec(name).get("volumes", ())}

    def says(self, *parts):
        return any(all(part in note for part in parts) for note in self.notes)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`web` is the body of one service with an image, in flow style. `text` is a whole file."""
    folder = tmp_path / "shop"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def run(web="", top="", *, text=None, files=None, shell=None, prefix=None, **options):
        text = text or f"services:\n  web: {{image: app, {web}}}\n{top}\n"
        for name, content in {"compose.yaml": text, **(files or {})}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        project = load(["."], shell or {}, **options)
        result = convert(project, "prod", prefix)
        public = result.cluster + result.application
        objects = list(yaml.load_all(public + result.secrets, yaml.CSafeLoader))
        return Imported(public, objects, list(map(str, project.notes.in_order())), result.rules)

    return run
