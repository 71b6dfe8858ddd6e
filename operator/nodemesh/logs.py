"""Log output for the operator and the agent: lines for people, or JSON for collectors."""

import logging
from enum import StrEnum

from pythonjsonlogger.core import RESERVED_ATTRS
from pythonjsonlogger.json import JsonFormatter


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def configure(log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    if log_format is LogFormat.JSON:
        names = {"levelname": "level", "name": "logger"}
        fields = ["levelname", "name", "message"]
        omitted = [*RESERVED_ATTRS, "settings"]  # kopf attaches all of its settings to a record.
        handler.setFormatter(
            JsonFormatter(fields, rename_fields=names, reserved_attrs=omitted, timestamp="time")
        )
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    # Libraries report every request and handler call at INFO.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("nodemesh").setLevel(logging.INFO)
    logging.getLogger("kubernetes").setLevel(logging.ERROR)  # It logs the errors it also raises.


class ProblemLog:
    """Logs a problem when it appears or changes, and not on every retry."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._last: str | None = None

    def report(self, problem: str) -> None:
        if problem != self._last:
            self._logger.warning("%s", problem)
        self._last = problem

    def clear(self) -> None:
        self._last = None
