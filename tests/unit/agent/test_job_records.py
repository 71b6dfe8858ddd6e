"""A host remembers more deployments than one report can hold."""

import asyncio
import os

from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.features.deployments.job import FORMAT_VERSION, JobRecord
from nodemesh.agent.features.deployments.step import Deployments
from nodemesh.protocol import codec
from nodemesh.protocol.deployments import Job, Order
from nodemesh.protocol.report import MAX_JOBS, Report
from nodemesh.protocol.steps import Permission


def test_one_that_dropped_out_of_the_report_comes_back_and_does_not_run_again(tmp_path):
    (folder := tmp_path / "deployments").mkdir()
    orders = [Order(f"job-{n}", "1", ("/bin/false",), 1) for n in range(MAX_JOBS + 1)]
    for age, order in enumerate(orders):
        path = folder / f"{order.name}.json"
        path.write_bytes(codec.encode(JobRecord(FORMAT_VERSION, order, Job("1", "done"), None)))
        os.utime(path, (age, age))
    context = AgentContext(tmp_path, frozenset([Permission.HOST_DEPLOYMENTS]), None, None)
    deployments = Deployments(context)

    def heard():
        return codec.decode(codec.encode(context.reporter.report), Report).jobs

    assert set(heard()) == {order.name for order in orders[1:]}
    asyncio.run(deployments.take(orders[0]))
    assert heard()["job-0"] == Job("1", "done")
