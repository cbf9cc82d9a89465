"""The memory that a cluster manager gives an executor beside its heap."""

import re
from collections.abc import Mapping

from zc_serializer.settings import size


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
