"""The spark.itask.* settings."""

import re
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


def overhead_allowance(conf: Mapping[str, str]) -> int | None:
    """What an executor's container has beside the JVM's heap, where a cluster manager sizes one."""
    master = conf.get("spark.master", "")
    if not re.match("yarn|k8s", master):
        return None
    overhead = size(conf, "spark.executor.memoryOverhead")
    if overhead is None:
        factor = "0.1"
        if master.startswith("k8s"):
            factor = conf.get("spark.kubernetes.memoryOverheadFactor", "0.4")
        factor = conf.get("spark.executor.memoryOverheadFactor", factor)
        heap = size(conf, "spark.executor.memory") or 1 << 30
        least = size(conf, "spark.executor.minMemoryOverhead") or 384 << 20
        overhead = max(int(heap * float(factor)), least)
    return overhead + (size(conf, "spark.executor.pyspark.memory") or 0)
