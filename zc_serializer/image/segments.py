"""The lifetime of received segments, and how much memory a shuffle may hold."""

import sys
import time

from _spark_plugin import collector
from zc_serializer.image import extension

_MAX_STAGING = 32 << 20
_MIN_STAGING = 512 << 10
_MAX_PINNED_UNNOTICED = 1 << 20
_next_sweep = 0.0


def sweep() -> None:
    """Recycles, now, every segment that nothing refers into. Reading does so by itself, in time."""
    if not extension.MISSING:
        extension.native.sweep()


def max_staged() -> int:
    """Bytes that a writer may stage. A reader may leave twice that pinned but unused."""
    if sys.platform != "linux":
        return _MAX_STAGING
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return _MAX_STAGING
    with open("/proc/self/statm") as statm:
        unmapped = limit - int(statm.read().split()[0]) * resource.getpagesize()
    return max(_MIN_STAGING, min(_MAX_STAGING, unmapped // 16))


def bound_pinning() -> None:
    """Sets how much a reader may pin before it hands out ordinary objects.

    A record that is kept pins its whole segment. A hook on `free` notices when records are dropped,
    and recycles their segments. Where that hook is off, or under `ulimit -d`, unused segments could
    make the user's next allocation fail at a hard limit, so only a little may be pinned.
    """
    if extension.MISSING:
        return
    import resource

    waste = most = 2 * max_staged()
    hooked = collector.is_allowed() and extension.native.hook_frees()
    limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    mapped, data = (soft != resource.RLIM_INFINITY for soft, _ in limits)
    if data or (mapped and not hooked):
        most = _MAX_PINNED_UNNOTICED
    elif hooked and not mapped:
        most = sys.maxsize
    extension.native.bound(waste, most)


def _after_collection(phase: str, info: dict[str, int]) -> None:
    """Frees unused segments after a full collection, taking at most 5% of the time."""
    global _next_sweep
    if phase == "stop" and info["generation"] == 2 and (start := time.monotonic()) >= _next_sweep:
        sweep()
        _next_sweep = start + 20 * (time.monotonic() - start)


if not extension.MISSING:
    collector.add_callback(_after_collection)
    collector.add_sweeper(sweep)
