"""Runs Helm on the checkout's chart."""

import tempfile

from nodemesh.lab import processes, tools
from nodemesh.lab.operator_pod import NAMESPACE
from tests.support.commands import execute
from tests.support.project import DEPLOY, documents

CHART = DEPLOY / "chart"
REQUIRED = {"image.repository": "nodemesh", "gateway.url": "https://mesh.example.com:8443"}


def helm(*arguments, values=None, namespace=NAMESPACE, check=True):
    settings = [f"--set={key}={value}" for key, value in (values or {}).items()]
    with tempfile.TemporaryDirectory() as home:
        command = [tools.path("helm"), f"--namespace={namespace}", *arguments, *settings]
        return execute(command, env=processes.environment(HOME=home), check=check)


def render(values, chart=CHART, **options):
    return documents(helm("template", "nodemesh", chart, values=values, **options).stdout)
