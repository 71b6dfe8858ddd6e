"""Amounts of memory and of CPU, written as Kubernetes writes them."""

import re
from decimal import Decimal
from math import ceil
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from nodemesh.api.rules import Rule

_NUMBER = r"([0-9]{1,15}(\.[0-9]{1,3})?)"
_MEMORY, _CPU = rf"^{_NUMBER}(k|M|G|T|Ki|Mi|Gi|Ti)?$", rf"^{_NUMBER}(m)?$"
_BYTES = {
    **{unit: 1000**power for power, unit in enumerate(("", "k", "M", "G", "T"))},
    **{unit: 1024**power for power, unit in enumerate(("Ki", "Mi", "Gi", "Ti"), 1)},
}
_MEMORY_HELP = "must be an amount of memory from 4Mi to 64Ti, such as 256Mi or 2G"
_CPU_HELP = 'must be from 10m to 4096 cores, such as 2, "0.5" or 500m'


def _amount(value: int | str, pattern: str, units: dict[str, int]) -> int:
    found = re.fullmatch(pattern, str(value))
    return ceil(Decimal(found[1]) * units[found[3] or ""]) if found else -1


def bytes_of(memory: int | str) -> int:
    return _amount(memory, _MEMORY, _BYTES)


def millicores_of(cpu: int | str) -> int:
    return _amount(cpu, _CPU, {"": 1000, "m": 1})


def _whole_number_or_text(value: Any) -> Any:
    if type(value) not in (int, str):
        raise ValueError('must be a whole number or a string; write 0.5 as "0.5" or 500m')
    return value


def _schema(pattern: str) -> WithJsonSchema:
    return WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": pattern, "maxLength": 24})


def _between(least: str, most: str) -> str:
    amount = "quantity(string(self))"
    below, above = f"isLessThan(quantity('{least}'))", f"isGreaterThan(quantity('{most}'))"
    return f"!{amount}.{below} && !{amount}.{above}"


Memory = Annotated[
    int | str,
    BeforeValidator(_whole_number_or_text),
    _schema(_MEMORY),
    Rule(_between("4Mi", "64Ti"), lambda value: 2**22 <= bytes_of(value) <= 2**46, _MEMORY_HELP),
]

Cpu = Annotated[
    int | str,
    BeforeValidator(_whole_number_or_text),
    _schema(_CPU),
    Rule(_between("10m", "4096"), lambda value: 10 <= millicores_of(value) <= 4096_000, _CPU_HELP),
]
