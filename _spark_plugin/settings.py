"""Every spark.zc.* and spark.itask.* setting, read as people type them."""

import difflib
import os
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass

MEMORY = "spark.itask.memory"
OPERATORS = "spark.itask.operators"
ENABLED = "spark.itask.enabled"
FORCE_INTERRUPTS = "spark.itask.forceInterrupts"
TUNE_GC = "spark.itask.tuneGc"
CACHE_ZIP_IMPORTS = "spark.itask.cacheZipImports"
FAST_TEXT_LINES = "spark.itask.fastTextLines"
ROUTE = "spark.zc.route"
DIRECTORY = "spark.zc.dir"
CHUNK_SIZE = "spark.zc.chunkSize"
AGENT_PORT = "spark.zc.port"
DRIVER_PORT = "spark.zc.driver.port"
TASK_NAMES = (MEMORY, OPERATORS, ENABLED, FORCE_INTERRUPTS, TUNE_GC)
"""Those that an ITask needs in its worker."""
NAMES = (
    *TASK_NAMES,
    CACHE_ZIP_IMPORTS,
    FAST_TEXT_LINES,
    ROUTE,
    DIRECTORY,
    CHUNK_SIZE,
    AGENT_PORT,
    DRIVER_PORT,
)

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?b?|(b))?")


class SettingError(ValueError):
    """A setting has a value that it cannot take."""

    def __init__(self, name: str, value: str, takes: str) -> None:
        super().__init__(name, value, takes)

    def __str__(self) -> str:
        return "{} is {!r}, but it takes {}.".format(*self.args)


class PluginWarning(RuntimeWarning):
    """The job goes on, but not in the way that its settings ask."""


@dataclass(frozen=True)
class Settings:
    memory: int | None = None
    operators: bool = False
    enabled: bool = True
    force_interrupts: bool = False
    tune_gc: bool = True
    cache_zip_imports: bool = True
    fast_text_lines: bool = True
    route: str = "auto"
    directories: tuple[str, ...] = ()  # empty: Spark's local dirs
    chunk_size: int = 256 << 20
    agent_port: int = 0  # 0: any free port
    driver_port: int = 0

    @classmethod
    def read(cls, conf: Mapping[str, str]) -> "Settings":
        """Raises SettingError for a bad value."""
        return cls(
            size(conf, MEMORY, least=16 << 20),
            flag(conf, OPERATORS, cls.operators),
            flag(conf, ENABLED, cls.enabled),
            flag(conf, FORCE_INTERRUPTS, cls.force_interrupts),
            flag(conf, TUNE_GC, cls.tune_gc),
            flag(conf, CACHE_ZIP_IMPORTS, cls.cache_zip_imports),
            flag(conf, FAST_TEXT_LINES, cls.fast_text_lines),
            choice(conf, ROUTE, ("auto", "exchange", "inline"), cls.route),
            _directories(conf.get(DIRECTORY, "")),
            size(conf, CHUNK_SIZE, 1 << 20, 64 << 30) or cls.chunk_size,
            _port(conf, AGENT_PORT),
            _port(conf, DRIVER_PORT),
        )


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
        name,
        conf[name],
        f"a size such as 512m or 2g, from {format_bytes(least)} to {format_bytes(most)}",
    )


def format_bytes(amount: float) -> str:
    """A number of bytes for a message."""
    power = min(max(int(amount).bit_length() - 1, 0) // 10, 4)
    return f"{amount / 1024**power:.4g} {('B', 'KB', 'MB', 'GB', 'TB')[power]}"


def _directories(value: str) -> tuple[str, ...]:
    """A comma-separated list, as in spark.local.dir. Executors resolve ~ and relative paths."""
    paths = [path.strip().removeprefix("file://") for path in value.split(",") if path.strip()]
    if any("://" in path or "\0" in path or not path for path in paths):
        raise SettingError(DIRECTORY, value, "local directories, separated by commas")
    return tuple(dict.fromkeys(map(os.path.normpath, paths)))


def _port(conf: Mapping[str, str], name: str) -> int:
    value = conf.get(name, "").strip() or "0"
    if not (value.isdecimal() and (int(value) == 0 or 1024 <= int(value) <= 65535)):
        raise SettingError(name, conf[name], "a port from 1024 to 65535, or 0 for any free one")
    return int(value)


def check(conf: Mapping[str, str], prefix: str) -> None:
    """Raises SettingError for a bad value, and warns of an unknown name with this prefix."""
    known = [name for name in NAMES if name.startswith(prefix)]
    for name in conf:
        if name.lower().startswith(prefix) and name not in known:
            nearest = difflib.get_close_matches(name, known, 1, 0)[0]
            message = f"{name} is not a setting and has no effect. Did you mean {nearest}?"
            warnings.warn(message, PluginWarning, stacklevel=2)
    Settings.read(conf)
