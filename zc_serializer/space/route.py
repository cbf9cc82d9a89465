"""The policy behind spark.zc.route: which bytes of a map task go through chunks, and why not."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from _spark_plugin.settings import format_bytes
from _spark_plugin.spark_conf import integer, may_be, text
from zc_serializer import fallback
from zc_serializer.fallback import Code
from zc_serializer.space.plan import Plan

# In bytes a second. On a slow link any compression pays. On a very slow one even large values go
# inline, where Spark compresses them.
SLOW_LINK, VERY_SLOW_LINK = 150 << 20, 10 << 20
# Each pair of a map and a reducer costs a request, where Spark fetches many blocks in one.
MAX_REDUCERS = 2000
# How many times smaller a large value must get for compressing it to pay. The less it shrinks, the
# slower LZ4 is, and on one host it saves only a trip through the page cache.
RATIO_ON_ONE_HOST, RATIO_ON_A_LINK, RATIO_ON_A_SLOW_LINK = 8.0, 2.0, 1.1
# The bytes of one map task, or of all unleased chunks, for which an agent is started.
WORTH_AN_AGENT = 1 << 20

NOT_STARTED = Code.FASTER.because(
    "The map task has too little that would gain from chunks for an agent to be started."
)
STARTING = Code.STARTING.because("Not every executor's agent has been reached yet.")
FOR_NOW = NOT_STARTED, STARTING  # reasons that may pass while a task runs
NO_ROOM = Code.NO_ROOM.because(
    "The executor has too little memory to spare for an agent; "
    "raise spark.executor.memoryOverhead, or spark.itask.memory if that is set."
)
NO_AGENT = "This executor's agent does not answer; its log has the cause."
NO_PORT = Code.PORT.because("This executor's agent found no free port; check spark.zc.port.")
NO_SERVER = Code.PORT.because(
    "The metadata server in the driver does not answer; "
    "if a firewall is in the way, set spark.zc.driver.port and open that port."
)

_OUTLIVES = "lets shuffle files outlive their executor, which chunks cannot"
_REMOVES = "removes executors, and their chunks with them"
_ENCRYPTS = "asks for encryption, and chunks have none"
_ANYWHERE = {
    "spark.io.encryption.enabled": _ENCRYPTS,
    "spark.authenticate": "asks for challenge and response, and the plugin's ports take a token",
    "spark.shuffle.useOldFetchProtocol": "hides which task attempt wrote a shuffle file",
}
_ON_A_CLUSTER = {
    "spark.shuffle.service.enabled": _OUTLIVES,
    "spark.dynamicAllocation.enabled": _REMOVES,
    "spark.streaming.dynamicAllocation.enabled": _REMOVES,
    "spark.decommission.enabled": _OUTLIVES,
    "spark.storage.decommission.enabled": _OUTLIVES,
    "spark.network.crypto.enabled": _ENCRYPTS,
    "spark.authenticate.enableSaslEncryption": _ENCRYPTS,
    "spark.ssl.rpc.enabled": _ENCRYPTS,
}
_IN_MEMORY = "spark.kubernetes.local.dirs.tmpfs"
_STOCK_SHUFFLE = {
    "spark.shuffle.manager": (
        "sort",
        "tungsten-sort",
        "org.apache.spark.shuffle.sort.sortshufflemanager",
    ),
    "spark.shuffle.sort.io.plugin.class": (
        "org.apache.spark.shuffle.sort.io.localdiskshuffledataio",
    ),
}


class Route(NamedTuple):
    images: bool  # every segment is an image; if not, the writer chooses for those in chunks
    blobs: bool  # large values go into chunks
    reason: str  # why segments go inline; empty if they go through chunks
    ratio: float = RATIO_ON_A_LINK  # by which a large value must shrink to be compressed; 0: never


class View(NamedTuple):
    """What an agent knows of the cluster."""

    trouble: str = ""  # why no chunk may be written now
    members: int = 1
    verified: bool = False  # every member's port has been reached by another member
    shared: bool = True  # no member is known whose files this one cannot open
    speed: float = 0  # bytes a second from another host; 0 until measured

    def pack(self) -> list[Any]:
        return [fallback.pack(self.trouble), *self[1:]]

    @classmethod
    def unpack(cls, packed: Sequence[Any]) -> "View":
        return cls(fallback.unpack(packed[0]), *packed[1:])


def inline(reason: str) -> Route:
    return Route(False, False, reason)


def obstacle(conf: Mapping[str, str], local: bool) -> str:
    """Why chunks cannot be trusted under these settings, or an empty string."""
    if not sys.platform.startswith("linux"):
        return Code.NOT_LINUX.because("The exchange space needs Linux.")
    for name, effect in (_ANYWHERE if local else _ANYWHERE | _ON_A_CLUSTER).items():
        if may_be(conf, name, True):
            code = Code.ENCRYPTION if effect is _ENCRYPTS else Code.SPARK_SETTING
            return code.because(f"{name} {effect}.")
    for name, stock in _STOCK_SHUFFLE.items():
        if text(conf, name).lower() not in ("", *stock):
            return Code.SPARK_SETTING.because(
                f"{name} moves the shuffle files whose life chunks follow."
            )
    if not local and may_be(conf, _IN_MEMORY, True) and not text(conf, "spark.zc.dir"):
        return Code.CHUNK_DIRECTORY.because(
            f"{_IN_MEMORY} would count chunks against the pod's memory; set spark.zc.dir."
        )
    if not local and integer(conf, "spark.task.maxFailures", 4) <= 1:
        return Code.NO_RETRY.because(
            "spark.task.maxFailures=1 leaves no retry with which to recover a lost chunk."
        )
    return ""


def settled(plan: Plan) -> Route | None:
    """The route, if it does not depend on the state of the cluster."""
    if plan.obstacle:
        return inline(plan.obstacle)
    return _through_chunks(plan) if plan.local else None


def _through_chunks(plan: Plan) -> Route:
    forced = plan.route == "exchange"
    return Route(forced, True, "", 0 if forced else RATIO_ON_ONE_HOST)


def at_best(plan: Plan, reducers: int) -> Route:
    """The route once every agent has started, if all is well."""
    return choose(plan, View(members=plan.executors, verified=True), reducers)


def choose(plan: Plan, view: View, reducers: int) -> Route:
    if view.trouble:
        return inline(view.trouble)
    if plan.route == "exchange" or (plan.one_host and plan.share and view.shared):
        return _through_chunks(plan)
    if not view.verified or view.members < plan.executors:
        return inline(STARTING)
    if reducers > MAX_REDUCERS:
        return inline(
            Code.FASTER.because(
                f"Across hosts, Spark fetches faster for over {MAX_REDUCERS:,} reducers."
            )
        )
    if 0 < view.speed < SLOW_LINK:
        slow = f"The link between executors carries less than {format_bytes(SLOW_LINK)} a second."
        blobs = view.speed >= VERY_SLOW_LINK
        return Route(False, blobs, Code.FASTER.because(slow), RATIO_ON_A_SLOW_LINK)
    return Route(
        False,
        True,
        Code.FASTER.because("Across hosts, small records are faster in the compact form."),
    )
