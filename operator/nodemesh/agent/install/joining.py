"""The end of the join line: the unpacked bundle becomes the host's agent, or nothing changes."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from nodemesh import __version__
from nodemesh.agent.connection.gateway import GatewayClient
from nodemesh.agent.connection.identity import Credentials, read_token
from nodemesh.agent.connection.machine import Machine
from nodemesh.agent.install import bundle, installation, systemd
from nodemesh.agent.linux import versions
from nodemesh.agent.process import STATE_FOLDER, Settings
from nodemesh.agent.upgrade import record
from nodemesh.errors import NodemeshError
from nodemesh.pki import certificates


def _refuse_another_nodes_line(settings: Settings, node: str | None) -> None:
    """A line in the wrong terminal would take the host out of its mesh, with its quorum data."""
    known = Credentials(STATE_FOLDER, GatewayClient(settings.gateway)).identity
    if known is None or settings.token_file is None:
        return
    token, machine = read_token(settings.token_file), Machine(STATE_FOLDER)
    authority = certificates.fingerprint(certificates.read_certificate(known.authority))
    is_same_node = (token.authority, token.namespace, node) == (authority, *known.owner)
    is_copy = machine.changed or machine.copy_of == known.token_id
    if not (token.id == known.token_id or is_same_node or is_copy):
        raise NodemeshError(
            f"this host is already the Node {'/'.join(known.owner)}, and the line is for another "
            "Node or operator, so nothing was changed. To upgrade the host, use the line from "
            "`nodemesh node upgrade-command`. To enroll it anew, which takes it out of its present "
            "mesh, run `nodemesh agent install --gateway URL --token-file FILE`"
        )


def settle(replaced: Path | None) -> None:
    """Keep the release that was installed by hand, also if a stopped guard left a trial open.

    That guard runs once more, to clean up, so its release stays as the previous one.
    """
    if (upgrade := record.read()) and upgrade.attempt.stage == "trying":
        record.write(upgrade.at("interrupted", record.INSTALLED_BY_HAND))
        replaced = upgrade.old_release
    installation.settle(replaced)


async def join(settings: Settings, node: str | None, *, check: bool) -> str:
    """Return what was seen. If `settings` allows nothing, the host's permissions stay.

    `node` is the Node that the token was made for, if it was made for one.
    """
    own = bundle.own()
    if own is None or own.root.parent != installation.HOME.resolve():
        raise NodemeshError("only the line from `nodemesh token create --print-command` runs this")
    _refuse_another_nodes_line(settings, node)
    for program in ("nft", "serf", "crun", "conmon"):
        await versions.locate(program)
    settings = replace(settings, allowed=settings.allowed or systemd.allowed())
    replaced, old_unit = installation.current(), systemd.installed_unit()
    switch = partial(installation.switch_to, own.root)
    try:
        await systemd.install(settings, check=check, once_admitted=switch)
        state = await systemd.wait_until_connected() if check else "started, and keeps trying"
    except (NodemeshError, OSError) as error:
        if installation.current() == replaced:
            raise
        installation.switch_to(replaced)
        await systemd.restore(old_unit)
        outcome = "the agent that was here runs again" if old_unit else "no agent is installed"
        raise NodemeshError(f"{error}; {outcome}") from None
    settle(replaced)
    allowed = ", ".join(sorted(settings.allowed)) or "the mesh alone"
    return f"nodemesh {__version__} is {state}. This host allows {allowed}."
