"""Resolves unquoted YAML scalars as kubectl does, whose YAML is neither 1.1 nor 1.2.

`no` is false and `010` is 8, but `12:30` and `2026-01-01` are text, and `1e3` is 1000.
"""

import math
import re

Scalar = str | int | float | bool | None


def _spellings(words: str, meaning: Scalar) -> dict[str, Scalar]:
    return {form: meaning for w in words.split() for form in (w, w.capitalize(), w.upper())}


_WORDS = {
    "": None,
    **_spellings("~ null", None),
    **_spellings("y yes true on", True),
    **_spellings("n no false off", False),
    **{f"{sign}.{w}": math.inf for sign in ("", "+", "-") for w in ("inf", "Inf", "INF")},
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
}
_PREFIXED = re.compile("[-+]?0([xX][0-9a-fA-F]{1,16}|[oO][0-7]{1,22}|[bB][01]{1,64})")
_OCTAL = re.compile("[-+]?0[0-7]{1,22}")
_DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def number(text: str) -> int | float:
    """kubectl sends 80.0 as 80."""
    value = float(text)
    return int(value) if value.is_integer() else value


def resolve(word: str) -> Scalar:
    if word in _WORDS:
        return _WORDS[word]
    if word[0] not in "+-.0123456789":
        return word
    digits = word.replace("_", "")
    if _PREFIXED.fullmatch(digits):
        return int(digits, 0)
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _DECIMAL.fullmatch(digits) and math.isfinite(float(digits)):
        return number(digits)
    return word
