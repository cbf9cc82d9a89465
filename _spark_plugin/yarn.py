"""The size of an executor's container on YARN, worked out since YARN does not tell it."""

import functools
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from _spark_plugin.spark_conf import factor, may_be, mebibytes

NAMES = (
    "spark.executor.memory",
    "spark.executor.memoryOverhead",
    "spark.executor.memoryOverheadFactor",
    "spark.executor.minMemoryOverhead",
    "spark.executor.pyspark.memory",
    "spark.memory.offHeap.enabled",
    "spark.memory.offHeap.size",
    "spark.yarn.isPython",
)
"""The settings that decide it."""
PROFILE_FILE = "spark-itask-profile-{}.json"
"""The driver ships each resource profile's requests to the executors under this name."""


class Size(NamedTuple):
    bytes: int
    is_enforced: bool
    """Whether YARN is known to kill the container above exactly this."""


def is_container() -> bool:
    return "CONTAINER_ID" in os.environ


def size(conf: Mapping[str, str], jvm_command: str, files: str) -> Size | None:
    """None if a setting cannot be read. `files` is the directory of SparkFiles."""
    profile: dict[str, int] = {}
    is_known = True
    if custom := re.search(r"--resourceProfileId\0([1-9]\d*)", jvm_command):
        try:
            with open(os.path.join(files, PROFILE_FILE.format(custom[1]))) as file:
                profile = json.load(file)
        except (OSError, ValueError):
            heap, is_known = re.search(r"-Xmx(\d+)[mM]\0", jvm_command), False
            profile = {"memory": int(heap[1])} if heap else {}
    try:
        asked = requested(conf, profile)
    except (ValueError, OverflowError):
        return None
    site = _yarn_site()
    checks = site is None or site.get("yarn.nodemanager.pmem-check-enabled") != "false"
    return Size(_granted(asked, site) << 20, is_known and checks)


def requested(conf: Mapping[str, str], profile: Mapping[str, int]) -> int:
    """In MiB, as in ResourceProfile.getResourcesForClusterManager."""
    import pyspark

    heap, least, off_heap = mebibytes(conf, "spark.executor.memory", "1g"), 384, 0
    if not pyspark.__version__.startswith("3."):
        least = mebibytes(conf, "spark.executor.minMemoryOverhead", "384m")
    scaled = max(int(factor(conf, "spark.executor.memoryOverheadFactor", 0.1) * heap), least)
    if may_be(conf, "spark.memory.offHeap.enabled", True):
        off_heap = mebibytes(conf, "spark.memory.offHeap.size", "0", bare="b")
    parts = {
        "memory": heap,
        "memoryOverhead": mebibytes(conf, "spark.executor.memoryOverhead", str(scaled)),
        "offHeap": off_heap,
        "pyspark.memory": mebibytes(conf, "spark.executor.pyspark.memory", "0"),
    }
    if not may_be(conf, "spark.yarn.isPython", True):
        del parts["pyspark.memory"]
    return sum(profile.get(name, default) for name, default in parts.items())


def _granted(asked: int, site: Mapping[str, str] | None) -> int:
    """YARN's scheduler rounds a request up."""
    if site is None:
        return asked

    def number(*names: str) -> int:
        return next((int(site[name]) for name in names if site.get(name, "").isdigit()), 1024)

    least = step = number("yarn.scheduler.minimum-allocation-mb")
    if "FairScheduler" in site.get("yarn.resourcemanager.scheduler.class", ""):
        step = number(
            "yarn.resource-types.memory-mb.increment-allocation",
            "yarn.scheduler.increment-allocation-mb",
        )
    return -(-max(asked, least) // max(step, 1)) * max(step, 1)


@functools.cache
def _yarn_site() -> dict[str, str] | None:
    """The node's own, or else the copy that Spark puts in the container."""
    for directory in os.environ.get("HADOOP_CONF_DIR"), "__spark_conf__/__hadoop_conf__":
        if directory and os.path.exists(path := os.path.join(directory, "yarn-site.xml")):
            from xml.etree import ElementTree

            with suppress(OSError, ElementTree.ParseError):
                return {
                    own.findtext("name", "").strip(): own.findtext("value", "").strip()
                    for own in ElementTree.parse(path).iter("property")
                }
    return None
