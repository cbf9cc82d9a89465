"""The spark.zc.* settings, checked once when the application starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from zc_serializer import settings
from zc_serializer.settings import SettingError

ROUTE = "spark.zc.route"
DIRECTORY = "spark.zc.dir"
CHUNK_SIZE = "spark.zc.chunkSize"
AGENT_PORT = "spark.zc.port"
DRIVER_PORT = "spark.zc.driver.port"


@dataclass(frozen=True)
class Config:
    route: str = "auto"
    directories: tuple[str, ...] = ()  # empty: Spark's local dirs
    chunk_size: int = 256 << 20
    agent_port: int = 0  # 0: any free port
    driver_port: int = 0

    @classmethod
    def parse(cls, conf: Mapping[str, str]) -> "Config":
        """Raises SettingError for a bad value, and warns of an unknown name."""
        known = (ROUTE, DIRECTORY, CHUNK_SIZE, AGENT_PORT, DRIVER_PORT)
        settings.warn_of_unknown(conf, "spark.zc.", known)
        return cls(
            settings.choice(conf, ROUTE, ("auto", "exchange", "inline"), cls.route),
            _directories(conf.get(DIRECTORY, "")),
            settings.size(conf, CHUNK_SIZE, 1 << 20, 64 << 30) or cls.chunk_size,
            _port(conf, AGENT_PORT),
            _port(conf, DRIVER_PORT),
        )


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
