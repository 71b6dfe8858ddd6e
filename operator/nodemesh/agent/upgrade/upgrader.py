"""The agent's part in an upgrade: take the order, fetch the release, and report what follows."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from yarl import URL

from nodemesh.agent.connection.gateway import UnreachableError
from nodemesh.agent.core.failures import explain
from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.install import bundle, installation
from nodemesh.agent.install.archives import Download
from nodemesh.agent.install.bundle import Bundle
from nodemesh.agent.linux import init
from nodemesh.agent.linux.programs import USE_BUNDLE, HostError
from nodemesh.agent.upgrade import guard_unit, record, staging, trial
from nodemesh.agent.upgrade.record import Record
from nodemesh.protocol.messages import UpgradeAgent
from nodemesh.protocol.steps import Permission
from nodemesh.protocol.upgrades import Attempt, UpgradeOrder, UpgradeState

log = logging.getLogger(__name__)


def find_obstacle(own: Bundle | None) -> str:
    """Why this agent cannot be replaced and taken back, if it cannot."""
    if not init.is_systemd():
        return (
            "the host has no systemd, which is what takes a failed release back; "
            "unpack new bundles by hand"
        )
    if own is None:
        return f"the agent was not installed from a bundle; {USE_BUNDLE}"
    if not (own.hash and own.root == installation.current() and init.is_agents_service()):
        return (
            f"the agent is not the service that the join line installed in {installation.HOME}; "
            f"stop it, and {installation.BY_HAND}"
        )
    return ""


class Upgrader:
    def __init__(self, context: AgentContext, gateway: URL, download: Download) -> None:
        self._context, self._gateway, self._download = context, gateway, download
        self._own = bundle.own()
        self._obstacle = find_obstacle(self._own)
        self._record = record.read()
        if self._record and self._record.attempt.stage == "fetching":
            self._end(self._record.at("interrupted", "the agent was stopped during the download"))
        self._post()

    def resume(self, find_problem: Callable[[], str | None], applying: Callable[[], bool]) -> None:
        """`find_problem` says what keeps this agent from being connected and converged."""
        if self._record and self._record.attempt.running:
            if self._own and self._own.hash == self._record.attempt.bundle:
                self._context.start(partial(trial.undergo, find_problem, applying))
            self._context.start(self._follow_guard)

    async def take(self, command: UpgradeAgent) -> None:
        order, own, last = command.order, self._own, self._record
        if Permission.UPGRADES not in self._context.allowed:
            raise HostError("the agent does not run with `--allow upgrades`")
        if self._obstacle or not (own and own.hash):
            raise HostError(self._obstacle)
        if last and last.attempt.id == order.id:
            return
        if last and last.attempt.running:
            raise HostError(f"the upgrade to {last.attempt.bundle} is still under way")
        wanted = order.bundle.short_hash
        attempt = Attempt(
            order.id, order.version, wanted, "done" if wanted == own.hash else "fetching"
        )
        taken = Record(record.FORMAT_VERSION, attempt, own.hash, order.timeout, str(self._gateway))
        self._keep(taken)
        if attempt.running:
            self._context.tasks.create_task(self._carry_out(own, order, taken))

    async def _carry_out(self, own: Bundle, order: UpgradeOrder, taken: Record) -> None:
        log.info("fetching %s, to upgrade to it", order.bundle.file)
        try:
            with installation.locked():
                await asyncio.to_thread(installation.prune, taken.new_release)
                await staging.stage(own, order.bundle, self._download)
                await guard_unit.install(taken.old_release)
                self._keep(taken.at("trying"))
        except (UnreachableError, installation.LockedError) as error:
            self._end(taken.at("interrupted", str(error)))
        except Exception as error:  # noqa: BLE001
            self._end(taken.at("failed", explain(error)))
        else:
            self._context.start(self._follow_guard)

    async def _follow_guard(self) -> None:
        await guard_unit.start()  # Unless it is running.
        while self._record and self._record.attempt.running:
            await asyncio.sleep(trial.POLL_SECONDS)
            self._record = record.read()
            self._post()

    def _keep(self, changed: Record) -> None:
        try:
            record.write(changed)
        except OSError as error:
            raise HostError(f"cannot write in {record.FOLDER}: {error.strerror}") from None
        self._record = changed
        self._post()

    def _end(self, ended: Record) -> None:
        """The cause is reported even if the disk does not take it."""
        log.error("the upgrade to %s has ended: %s", ended.attempt.bundle, ended.attempt.message)
        try:
            self._keep(ended)
        except HostError:
            self._record = ended
            self._post()

    def _post(self) -> None:
        own, attempt = self._own, self._record.attempt if self._record else None
        architecture, running = (own.manifest.architecture, own.hash) if own else (None, None)
        state = UpgradeState(architecture, running, self._obstacle, attempt)
        self._context.reporter.post(upgrade=state)
