"""An agent with no host behind it. It speaks the real protocol, over real TLS."""

import asyncio
import base64
import contextlib
import os
import secrets
import threading
import time

import aiohttp

from nodemesh import mergepatch
from nodemesh.agent.connection.gateway import GatewayClient, parse_url
from nodemesh.agent.connection.identity import Credentials
from nodemesh.agent.connection.streams import open_stream
from nodemesh.errors import NodemeshError
from nodemesh.protocol import codec, messages, parts
from nodemesh.protocol.messages import Applied, Apply, Inspect, Leave, Ping, StepResult
from nodemesh.protocol.report import InstanceState, Liveness, Report

_LOOP = asyncio.new_event_loop()
threading.Thread(target=_LOOP.run_forever, daemon=True).start()

STEPS = (
    "firewall",
    "wireguard",
    "discovery",
    "dns",
    "files",
    "certificates",
    "instances",
    "mtls",
    "ingress",
    "publish",
)


def run(coroutine, timeout=120):
    return asyncio.run_coroutine_threadsafe(coroutine, _LOOP).result(timeout)


def new_public_key():
    return base64.b64encode(os.urandom(32)).decode()


class SimulatedAgent:
    """Tests steer it through its attributes, and read what it was sent from `received`."""

    def __init__(self, name, gateway_url, folder):
        folder.mkdir(parents=True)
        self.name = name
        self.gateway = GatewayClient(parse_url(gateway_url))
        self.credentials = Credentials(folder, self.gateway)
        self.public_key = new_public_key()
        self.capabilities = dict.fromkeys([*STEPS, "services"], 1)
        self.run_id = secrets.token_hex(8)
        self.holds, self.document = None, {}
        self.drift = ()
        self.missing = ()  # The peers that it does not see.
        self.unhealthy = lambda workload: False
        self.data = lambda workload: (
            ""
        )  # The path that it writes to. None is an older agent's answer.
        self.streams = {}  # The handlers of its streams, by purpose.
        self.usage = {}  # What it measures, by instance.
        self.ended = {}  # Its ended instances, by service.
        self.logs = {}  # Their text, by instance.
        self.failing = {}  # Step, or "leave": its error.
        self.tamper = lambda answer: answer  # May return a message, bytes, or None for silence.
        self.answering = threading.Event()
        self.answering.set()
        self.received, self.sizes = [], []
        self.refusal = None
        self.connections = 0
        self.socket = None
        self._task = None

    def commands(self, *kinds):
        return [m for m in self.received if isinstance(m, kinds or (Apply, Leave))]

    @property
    def revisions(self):
        return [command.position.revision for command in self.commands(Apply)]

    @property
    def peers(self):
        return sorted(self.document.get("members", {}).keys() - {self.name})

    @property
    def workloads(self):
        return self.document.get("private", {}).get("duties", {})

    def report(self):
        if not self.document:
            return Report()
        state = "joining" if self.missing else "converged"
        liveness = Liveness(
            1, state, len(self.document["members"]) - 1 - len(self.missing), tuple(self.missing)
        )
        instances = {}
        for key, workload in self.workloads.items():
            listed = self.document["services"][workload["service"]]["instances"][key]
            sick = self.unhealthy(workload)
            message = "it is sick" if sick else ""
            retiring = listed.get("retiring", False)
            instances[key] = InstanceState(not sick, retiring, 0, message, self.data(workload))
        return Report(liveness, instances)

    def enroll(self, token):
        run(self.credentials.enroll(token))

    def connect(self):
        async def start():
            self._task = asyncio.create_task(self._stay_connected())

        run(start())
        return self

    def disconnect(self):
        async def stop():
            if self._task:
                self._task.cancel()
                await asyncio.wait([self._task])

        run(stop())

    def restart(self):
        self.disconnect()
        self.run_id = secrets.token_hex(8)
        self.connect()

    def send(self, *frames):
        socket = self.socket
        for frame in frames:
            run(self._send(socket, frame))

    async def _send(self, socket, message):
        with contextlib.suppress(ConnectionError):
            await socket.send_bytes(
                message if isinstance(message, bytes) else codec.encode(message)
            )

    async def _stay_connected(self):
        last_online = time.monotonic()
        while True:
            with contextlib.suppress(NodemeshError):
                async with self._connection() as socket:
                    await self._serve(socket)
                    last_online = time.monotonic()
            await asyncio.sleep(self._pause(time.monotonic() - last_online))

    def _connection(self):
        return self.gateway.connect(self.credentials.identity.tls)

    def _pause(self, offline_for):
        return 0.3

    def _hello(self):
        return messages.Hello(
            protocol=messages.PROTOCOL_VERSION,
            node=self.name,
            version="0.0.0+simulated",
            run_id=self.run_id,
            capabilities=self.capabilities | dict.fromkeys(self.streams, 1),
            public_key=self.public_key,
            address="192.0.2.200",
            holds=self.holds,
            newest=self.holds,
            report=self.report(),
        )

    async def _serve(self, socket):
        await self._send(socket, self._hello())
        answers, joiner = set(), parts.Joiner()
        try:
            async for frame in socket:
                if frame.type is not aiohttp.WSMsgType.BINARY:
                    break
                if (data := joiner.take(frame.data)) is None:
                    continue
                message = messages.read_from_gateway(data)
                self.received.append(message)
                if isinstance(message, messages.Welcome):
                    self.socket, self.connections = socket, self.connections + 1
                elif isinstance(message, messages.Refusal):
                    self.refusal = message.reason
                elif isinstance(message, messages.Command):
                    self.sizes.append(len(data))
                    answers.add(task := asyncio.create_task(self._obey(socket, message)))
                    task.add_done_callback(answers.discard)
                del frame, data, message  # Or each of thousands of agents would keep a whole view.
        finally:
            self.socket = None
            for task in answers:
                task.cancel()

    async def _obey(self, socket, command):
        while not self.answering.is_set():  # noqa: ASYNC110 - a test's thread sets it.
            await asyncio.sleep(0.02)
        match command:
            case Apply():
                answer = self.tamper(self._apply(command))
            case Leave():
                answer = self._leave(command)
            case Inspect():
                answer = messages.Inspected(command.id, self.drift)
            case Ping():
                answer = messages.Pong(command.id)
            case messages.Measure():
                answer = messages.Measured(command.id, time.monotonic(), self.usage)
            case messages.ListEnded():
                answer = messages.EndedListed(command.id, self.ended.get(command.service, ()))
            case messages.ReadLog():
                text = self.logs.get(command.instance, "")
                answer = messages.LogText(
                    command.id, text[int(command.after or 0) :], str(len(text))
                )
            case messages.OpenStream():
                handler, tls = self.streams[command.purpose], self.credentials.identity.tls
                await open_stream(self.gateway, tls, command, handler, _LOOP)
                answer = messages.Done(command.id)
        if answer is not None:
            await self._send(socket, answer)

    def _patched(self, command):
        return mergepatch.apply(self.document if command.base else {}, command.patch)

    def _apply(self, command):
        if command.base not in (None, self.holds):
            return Applied(command.id, command.position, error="the delta has the wrong base")
        document = self._patched(command)
        facts = {"port": document["network"]["port"], "peers": len(document["members"]) - 1}
        facts["instances"] = len(document.get("private", {}).get("duties", {}))
        steps = []
        for name in STEPS:
            steps.append(StepResult(name, self.failing.get(name), facts))
            if name in self.failing:
                self.holds = None
                break
        else:
            self.holds, self.document, self.drift = command.position, document, ()
        return Applied(command.id, command.position, tuple(steps), report=self.report())

    def _leave(self, command):
        if "leave" in self.failing:
            return messages.Left(command.id, error=self.failing["leave"])
        self.holds, self.document, self.public_key = None, {}, new_public_key()
        return messages.Left(command.id, ("nothing is left",))
