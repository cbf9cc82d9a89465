"""Every change that the plugin makes to the garbage collector. spark.itask.tuneGc allows them.

None of them hides a user's object from the user's own `gc.collect()`.
"""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

VARIABLE = "SPARK_ITASK_TUNE_GC"  # 0 in the workers' environment if the setting is false
Callback = Callable[[str, dict[str, int]], None]

_allowed = os.environ.get(VARIABLE) != "0"
_sweepers: list[Callable[[], None]] = []


def allow(allowed: bool) -> None:
    """For a task whose settings did not come through the environment."""
    global _allowed
    _allowed = allowed


def is_allowed() -> bool:
    return _allowed


def freeze() -> None:
    """Call it only before a worker's first task, so that it freezes none of the user's objects."""
    if _allowed:
        gc.freeze()


@contextmanager
def paused() -> Iterator[None]:
    """For the plugin's own bursts of short-lived records, where a collection finds nothing."""
    if enabled := _allowed and gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def young_only() -> Iterator[None]:
    """Puts off full collections while a table is filled. They would walk it, and free nothing.

    Young cycles are collected as usual. Old ones count as growth, and go at the next interrupt.
    """
    young, middle, old = gc.get_threshold()
    if raised := _allowed and old < 1000:
        gc.set_threshold(young, middle, 1000)
    try:
        yield
    finally:
        if raised and gc.get_threshold()[2] == 1000:  # or else the user has set it since
            gc.set_threshold(*gc.get_threshold()[:2], old)


def add_callback(callback: Callback) -> None:
    if _allowed:
        gc.callbacks.append(callback)


def remove_callback(callback: Callback) -> None:
    with suppress(ValueError):
        gc.callbacks.remove(callback)


def add_sweeper(sweep: Callable[[], None]) -> None:
    """Names a function that frees unused memory which the collector does not know of."""
    _sweepers.append(sweep)


def reclaim(cycles: bool) -> None:
    if cycles:
        gc.collect()
    for sweep in _sweepers:
        sweep()
