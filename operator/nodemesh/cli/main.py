"""Assembles the commands, and turns an error into one line."""

import logging
import sys
from typing import Annotated

import typer

from nodemesh import __version__
from nodemesh.agent.install import bundle
from nodemesh.cli import (
    agent,
    backup,
    compose,
    doctor,
    execute,
    graph,
    history,
    job,
    lab,
    logs,
    manifests,
    node,
    operator,
    peer_config,
    plan,
    plugin,
    quorum,
    reconcile,
    rotate,
    rotate_gateway,
    status,
    token,
    top,
    volume,
)
from nodemesh.errors import NodemeshError, exit_on_error

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("operator")(operator.run)
app.command("crds")(operator.crds)
app.command("validate")(manifests.validate)
app.command("render")(manifests.render)
app.command("plan")(plan.plan)
app.command("status")(status.status)
app.command("history")(history.history)
app.command("doctor")(doctor.doctor)
app.command("graph")(graph.graph)
app.command("reconcile")(reconcile.reconcile)
app.command("logs")(logs.logs)
app.command("top")(top.top)
app.command("exec")(execute.execute)
app.command("backup")(backup.backup)
app.command("restore")(backup.restore)
app.command("peer-config")(peer_config.peer_config)
app.add_typer(agent.app, name="agent")
app.add_typer(token.app, name="token")
app.add_typer(node.app, name="node")
app.add_typer(volume.app, name="volume")
app.add_typer(job.app, name="job")
app.add_typer(quorum.app, name="quorum")
app.add_typer(rotate.app, name="rotate")
rotate.app.command("gateway")(rotate_gateway.rotate_gateway)
app.add_typer(compose.app, name="import")
app.add_typer(lab.app, name="lab")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"nodemesh {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn plain Linux servers into one private cluster that is declared in Git."""


def main(name: str = "nodemesh") -> None:
    logging.getLogger("kubernetes").setLevel(logging.ERROR)  # Its warnings repeat our errors.
    with exit_on_error():
        try:
            app(plugin.move_global_options(sys.argv[1:]), prog_name=name)
        except ModuleNotFoundError as error:
            if bundle.own() is None:
                raise
            raise NodemeshError(
                f"this needs {error.name}, and a server has only `nodemesh agent` and its own "
                "`nodemesh doctor`; run it where you run kubectl"
            ) from None


def as_plugin() -> None:
    main("kubectl nodemesh")


def complete_plugin() -> None:
    print(*plugin.completions(typer.main.get_command(app), sys.argv[1:]), sep="\n")
