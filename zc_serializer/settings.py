"""Reads Spark settings as people type them. Both packages use it."""

import difflib
import re
import warnings
from collections.abc import Collection, Mapping

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?b?|(b))?")


class SettingError(ValueError):
    """A setting has a value that it cannot take."""

    def __init__(self, name: str, value: str, takes: str) -> None:
        super().__init__(name, value, takes)

    def __str__(self) -> str:
        return "{} is {!r}, but it takes {}.".format(*self.args)


class PluginWarning(RuntimeWarning):
    """The job goes on, but not in the way that its settings ask."""


def choice(conf: Mapping[str, str], name: str, choices: Collection[str], default: str) -> str:
    """One of the lower-case `choices`. A blank value counts as unset, here and below."""
    value = conf.get(name, "").strip().lower() or default
    if value not in choices:
        raise SettingError(name, conf[name], "one of " + ", ".join(choices))
    return value


def flag(conf: Mapping[str, str], name: str, default: bool) -> bool:
    return choice(conf, name, ("true", "false"), str(default).lower()) == "true"


def size(conf: Mapping[str, str], name: str, least: int = 0, most: int = 1 << 50) -> int | None:
    """Bytes, or None if unset. A bare number is MiB, as in Spark's memory settings."""
    value = conf.get(name, "").strip().lower()
    if not value:
        return None
    if match := _SIZE.fullmatch(value):
        number, unit, plain = match.groups()
        amount = float(number) * 1024 ** "bkmgt".index(unit or plain or "m")
        if least <= amount <= most:
            return int(amount)
    raise SettingError(
        name, conf[name], f"a size such as 512m or 2g, from {spell(least)} to {spell(most)}"
    )


def spell(amount: float) -> str:
    """A number of bytes for a message."""
    power = min(max(int(amount).bit_length() - 1, 0) // 10, 4)
    return f"{amount / 1024**power:.4g} {('B', 'KB', 'MB', 'GB', 'TB')[power]}"


def warn_of_unknown(conf: Mapping[str, str], prefix: str, known: Collection[str]) -> None:
    for name in conf:
        if name.lower().startswith(prefix) and name not in known:
            nearest = difflib.get_close_matches(name, known, 1, 0)[0]
            message = f"{name} is not a setting and has no effect. Did you mean {nearest}?"
            warnings.warn(message, PluginWarning, stacklevel=2)
