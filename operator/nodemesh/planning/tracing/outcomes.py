"""Says why an attempt to connect ended as it did, and claims nothing that no host has seen."""

from dataclasses import dataclass

from nodemesh.errors import some
from nodemesh.planning.tracing.rules import Ruling
from nodemesh.protocol.diagnosis import Attempt, Dial, Explanation, Packet, Verdict
from nodemesh.protocol.directory import End

UPGRADE = "upgrade it with the line from `nodemesh node upgrade-command`"
_NOTHING_SEEN = Explanation()


def cannot_tell(node: str, check: str, why: str, remedy: str | None = None) -> Verdict:
    return Verdict(node, check, "fail", f"cannot tell: {why}", remedy, untried=True)


def by_rules_alone(untried: Verdict) -> Verdict:
    """For a caller that can never be asked, and whose trace could otherwise never pass."""
    why = untried.message.removeprefix("cannot tell: ")
    message = f"not tried, and judged by the rules alone: {why}"
    return Verdict(untried.node, untried.check, "note", message, untried.remedy)


@dataclass(frozen=True)
class Trial:
    """One caller's attempt at one address, and all that is known about it."""

    caller: End
    target: End
    dial: Dial
    attempt: Attempt
    ruling: Ruling | None  # None if no member has the address, though it is in the mesh's ranges.
    near: Explanation = _NOTHING_SEEN  # What the caller's host saw.
    far: Explanation = _NOTHING_SEEN  # What the target's host saw.
    far_unknown: str = ""  # Why the target's host has not said.

    @property
    def packet(self) -> Packet:
        return Packet(self.caller.address, self.attempt.source_port, self.dial)

    @property
    def _where(self) -> str:
        where = f"{self.dial.address}:{self.dial.port}"
        return f"{where} ({self.target})" if self.target.service else where

    def _found(self, message: str, remedy: str | None = None) -> Verdict:
        return Verdict(self.caller.name, "connect", "fail", f"{self._where}{message}", remedy)

    def _unknown(self, why: str, remedy: str) -> Verdict:
        because = f", and {self.far_unknown}" if self.far_unknown else ""
        return cannot_tell(self.caller.name, "connect", f"{self._where} {why}{because}", remedy)

    def verdict(self) -> Verdict:
        outcome = self.attempt.outcome
        if outcome == "connected":
            return Verdict(self.caller.name, "connect", "ok", f"{self._where} answers")
        if self.ruling is None:
            return self._found(": no node and no instance has this address", "check the address")
        if self.attempt.way == "none" and not self.dial.address.is_loopback:
            return self._found(f": {self.caller.node} has no route there", "check the address")
        if outcome == "silent" and not self.ruling.allowed:
            also = "; nothing listens there either" if self.far.listening is False else ""
            cause = f"the firewall of {self.ruling.node} drops it"
            return self._found(f": no answer, since {cause}{also}")
        for node, seen in ((self.caller.node, self.near), (self.target.node, self.far)):
            if seen.blocked_by and not seen.arrived:
                return self._found(f": on {node}, {seen.blocked_by}", "open it in that firewall")
        if outcome == "failed":
            return self._found(f": {self.attempt.error}")
        return self._refused() if outcome == "refused" else self._silent()

    def _refused(self) -> Verdict:
        listeners = some(list(self.far.listeners))
        if self.far.listening is None:
            why = "refuses, so nothing listens there or a firewall rejects it"
            return self._unknown(why, "look at the program there, and at the firewalls on the way")
        if self.far.listening:
            remedy = "have it take IPv4, or find the firewall that rejects the connection"
            return self._found(f" refuses, though a program listens on {listeners}", remedy)
        if listeners:
            message = f" refuses: the program listens only on {listeners}"
            return self._found(message, "have it listen on 0.0.0.0")
        remedy = f"start the program there, and have it listen on {self.dial.address}"
        return self._found(" refuses: nothing listens there", remedy)

    def _silent(self) -> Verdict:
        by_udp = self.dial.protocol == "udp"
        if not self.far.arrived or self.far.listening is None:
            why = "gives no answer" + (", as many UDP programs do" if by_udp else "")
            remedy = "if nothing above explains it, look at the firewalls and the program there"
            return self._unknown(why, remedy)
        if not self.far.listening:
            return self._found(": the packet arrives, but nothing listens there")
        if by_udp:
            message = f"{self._where} gets the datagram and has a listener, which does not answer"
            return Verdict(self.caller.name, "connect", "note", message)
        remedy = "see whether the program accepts connections, and whether a firewall drops replies"
        return self._found(": the packet arrives, but no answer comes back", remedy)
