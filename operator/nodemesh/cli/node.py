"""`nodemesh node`."""

from typing import Annotated

import typer

from nodemesh.cli import join_line, options
from nodemesh.cli.coroutines import run_async

app = typer.Typer(no_args_is_help=True, help="Act on one node.")


@app.command()
@run_async
async def forget(
    name: Annotated[str, typer.Argument(help="The node. Its Node object may be gone.")],
    namespace: options.Namespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Drop the leave that is owed to a host that is gone for good, and free its address."""
    from nodemesh.api.request import RequestAction
    from nodemesh.kube import requests

    async with requests.connect(kubeconfig, context) as api:
        print(await requests.ask(api, namespace, RequestAction.FORGET, name, str))


@app.command("upgrade-command")
@run_async
async def upgrade_command(
    gateway: options.LineGateway = None,
    operator_namespace: options.OperatorNamespace = options.OPERATOR_NAMESPACE,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Print the line that moves any enrolled host to the operator's release. It is no secret."""
    from nodemesh.kube import authority, client

    async with client.connect(kubeconfig, context) as api:
        pem, published = await authority.published(api, operator_namespace)
    print(join_line.compose(join_line.choose_gateway(gateway, published), pem))
