"""Keeps this node's etcd running, and reports what it sees."""

import asyncio
import contextlib
import shutil
import time

import aiohttp
from msgspec.structs import replace

from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.features.quorum import etcd_programs
from nodemesh.agent.features.quorum.data import Disk
from nodemesh.agent.features.quorum.etcd import Etcd, Observer, Raft
from nodemesh.agent.features.quorum.etcd_programs import Program, Programs
from nodemesh.agent.features.quorum.upgrade import CLOSE_ENOUGH, Preparation, check_others, is_newer
from nodemesh.agent.linux import daemons
from nodemesh.agent.linux.daemons import Daemon
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line
from nodemesh.listeners import Port
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.quorum import (
    CLIENT_PORT,
    ETCD_USER,
    PEER_PORT,
    Change,
    Data,
    Engine,
    MemberState,
    Peer,
    Quorum,
    RaftView,
    Seat,
    release_series,
)
from nodemesh.waiting import wait_for_event

_CALM, _RESTLESS = 2.5, 0.15
_LONGEST_BACKOFF = 5
_PANIC = 2  # Go's exit status. A busy port, or another fault of the host, gives 1.
_PANICS_BEFORE_MOVING = 3
_BETWEEN_FETCHES = 60


class EtcdSupervisor:
    def __init__(
        self, context: AgentContext, disk: Disk, daemon: Daemon, wanted: Assignment
    ) -> None:
        self.wanted = wanted
        self.etcd = Etcd(context.folder, wanted.me.address)
        self.looked = asyncio.Event()
        self._reporter, self._disk, self._daemon = context.reporter, disk, daemon
        self._ports, self._engines = context.ports, context.engines
        self._proved: object = None
        self._message = ""
        self._panics = 0  # Since it last saw a leader.
        self._next_start, self._backoff = 0.0, 0.25
        self._started = False  # Since it was last found to have stopped.
        self._looking = asyncio.Lock()
        self._wake = asyncio.Event()
        self._observer: Observer | None = None
        self._programs = Programs()
        self._running: str | None = None  # The version of the process.
        self._upgrading = False
        self._preparation = Preparation(self.etcd, disk)

    def follow(self, wanted: Assignment) -> None:
        if wanted.mesh.private != self.wanted.mesh.private:
            self._wake.set()
        self.wanted = wanted

    async def change(self, change: Change) -> None:
        await self.etcd.change(change)
        await self.look()
        self._wake.set()

    async def upgrade(self) -> None:
        """Stop etcd so that it starts again with the newer program, also after a reboot."""
        program, running = await self._programs.preferred(), self._running
        if running is None or not is_newer(program, running):
            raise HostError("there is no newer etcd to move to")
        if obstacle := self._preparation.obstacle(program, running):
            raise HostError(obstacle)
        if release_series(program.version) != release_series(running):
            async with self._looking:
                await check_others(self._observing(), self.etcd.address)
            await self._preparation.back_up(program)
        async with self._looking:
            await check_others(self._observing(), self.etcd.address)
            self._disk.note_version(program.version)
            self._upgrading = True
            self._reporter.post(quorum=MemberState(self._disk.data, engine=await self._engine()))
            await self._daemon.stop()
            self._started, self._next_start = False, 0
        self._wake.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._fetch_bundled_etcd())
                await self._watch()
        finally:
            self._observer = None

    async def _fetch_bundled_etcd(self) -> None:
        """A member that has data goes on with the etcd it has, and never waits for a download."""
        while True:
            with contextlib.suppress(HostError):
                await self._engines.provide("etcd")
            await asyncio.sleep(_BETWEEN_FETCHES)

    async def _watch(self) -> None:
        while True:
            async with aiohttp.ClientSession() as http:
                issued = self.etcd.certificate_times()
                self._observer = None
                with contextlib.suppress(OSError):
                    self._observer = Observer(self.etcd, http)
                while True:
                    self._wake.clear()
                    view = await self.look()
                    settled = view and all(p.started and not p.learner for p in view.peers)
                    await wait_for_event(self._wake, _CALM if settled else _RESTLESS)
                    if self._observer is None or self.etcd.certificate_times() != issued:
                        break
                await self._looking.acquire()
            self._observer = None
            self._looking.release()

    async def look(self) -> RaftView | None:
        async with self._looking:
            view, commit = None, 0
            try:
                await self._keep_running()
                view, commit = await self._observe()
                self._message = ""
            except (HostError, OSError) as error:
                # Why it last stopped says more than that its successor does not answer yet.
                silent = str(error).startswith("etcd does not answer")
                self._message = (silent and self._message) or one_line(str(error), 400)
            data, seat = self._disk.data, self.wanted.mesh.private.seat
            progress = f"{commit}-{self._disk.size()}" if seat and seat.learner and data else None
            self._upgrading = self._upgrading and view is None
            engine = await self._engine()
            self._reporter.post(quorum=MemberState(data, view, progress, self._message, engine))
            self.looked.set()
            return view

    async def _engine(self) -> Engine:
        try:
            program = await self._programs.preferred()
        except (HostError, OSError) as error:
            return Engine(self._running, None, self._upgrading, one_line(str(error), 400))
        obstacle = self._preparation.obstacle(program, self._running)
        return Engine(self._running, program.version, self._upgrading, obstacle)

    def _observing(self) -> Observer:
        if self._observer is None:
            raise HostError("the member's certificates cannot be read")
        return self._observer

    async def _keep_running(self) -> None:
        seat, settings = self.wanted.mesh.private.seat, self.wanted.mesh.quorum
        if self._daemon.running or not (seat and settings):
            return
        self._running = None
        if self._started:
            self._started = False
            self._panics += self._daemon.exit_status == _PANIC
            self._message = one_line(f"etcd stopped: {await self._daemon.exit_reason()}", 400)
        if time.monotonic() < self._next_start:
            raise HostError(self._message)
        self._next_start = time.monotonic() + self._backoff
        self._backoff = min(_LONGEST_BACKOFF, self._backoff * 2)
        await self._ports.require_free(
            *(Port("tcp", port, self.etcd.address) for port in (CLIENT_PORT, PEER_PORT))
        )
        fresh = self._disk.data is None
        program = await self._choose_program(seat)
        if fresh:
            await self._prepare(seat, settings)
        self._disk.note_version(program.version)
        new = fresh and seat.founds
        command = self.etcd.command(
            program.path, self.wanted.node, self._disk.etcd, settings, seat.joins, new=new
        )
        await self._daemon.start(
            [*daemons.unprivileged(ETCD_USER), *command], "1", environment=etcd_programs.ENVIRONMENT
        )
        self._started = True

    async def _choose_program(self, seat: Seat) -> Program:
        if data := self._disk.data:
            # Agents of the first release ran the host's own etcd, and recorded no version.
            version = data.etcd or await self._programs.hosts_own_version()
            # 3.4 panics at every start on a log entry that only 3.5 knows, and 3.5 mends that.
            stuck = self._panics >= _PANICS_BEFORE_MOVING
            return await self._programs.choose(version, may_move=stuck)
        await self._engines.provide("etcd")
        others = [address for address in seat.joins.values() if address != self.etcd.address]
        version = await self._observing().cluster_version(others) if others else None
        return await self._programs.choose(version, may_move=False)

    async def _prepare(self, seat: Seat, settings: Quorum) -> None:
        """A member that has lost its data has forgotten its votes, and must never start."""
        if not (seat.founds or seat.joins):
            raise HostError("its data is gone, so it must be removed and join again")
        if self._disk.label is None:
            self._disk.set_aside()
        self._disk.write_label(Data(settings.lineage, seat.id, secured=not seat.founds))
        restored = None
        if seat.snapshot:
            restored = self._disk.transfer("restored")
            shutil.rmtree(restored, ignore_errors=True)
            snapshot = self._disk.transfer(seat.snapshot)
            await self.etcd.restore(snapshot, self.wanted.node, restored, settings.lineage)
        self._disk.hand_over(restored)

    async def _observe(self) -> tuple[RaftView | None, int]:
        observer = self._observing()
        if self._running is None and (version := await observer.server_version()):
            self._disk.note_version(version)
            self._running = version
        raft = await observer.raft(self.etcd.address)
        if raft.lead == "0":
            return None, raft.commit
        self._backoff, self._panics = 0.25, 0
        if raft.lead != raft.id:
            return RaftView(raft.term, raft.lead, tuple(await observer.members())), raft.commit
        await self._lead(raft)
        checked = (self._check(observer, raft, peer) for peer in await observer.members())
        return RaftView(raft.term, raft.lead, tuple(await asyncio.gather(*checked)), True), 0

    async def _lead(self, raft: Raft) -> None:
        label, state = self._disk.label, self.wanted.mesh.private.state or ""
        if label and not label.secured:
            await self.etcd.secure()
            self._disk.write_label(replace(label, id=raft.id, secured=True))
            self._disk.drop_transfers()
        if self._proved != (raft.term, state):
            await self.etcd.publish(state)
            self._proved = (raft.term, state)

    async def _check(self, observer: Observer, leader: Raft, peer: Peer) -> Peer:
        healthy = peer.id == leader.id
        if peer.address and peer.started and not healthy:
            with contextlib.suppress(HostError):
                theirs = await observer.raft(peer.address)
                healthy = (theirs.id, theirs.lead, theirs.term) == (peer.id, leader.id, leader.term)
        match = leader.progress[peer.id].match if peer.id in leader.progress else 0
        caught_up = peer.learner and match > 0 and match >= leader.commit - CLOSE_ENOUGH
        return replace(peer, healthy=healthy, caught_up=caught_up)
