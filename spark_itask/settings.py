"""The spark.itask.* settings."""

from collections.abc import Mapping
from dataclasses import dataclass

from zc_serializer.settings import flag, size
from zc_serializer.task_cost import SWITCHES

PREFIX = "spark.itask."
NAMES = (
    *(PREFIX + name for name in ("memory", "operators", "enabled", "forceInterrupts")),
    *SWITCHES,
)


@dataclass(frozen=True)
class Settings:
    memory: int | None = None
    operators: bool = False
    enabled: bool = True
    force_interrupts: bool = False
    tune_gc: bool = True

    @classmethod
    def read(cls, conf: Mapping[str, str]) -> "Settings":
        return cls(
            memory=size(conf, "spark.itask.memory", least=16 << 20),
            operators=flag(conf, "spark.itask.operators", False),
            enabled=flag(conf, "spark.itask.enabled", True),
            force_interrupts=flag(conf, "spark.itask.forceInterrupts", False),
            tune_gc=flag(conf, "spark.itask.tuneGc", True),
        )
