"""When a worker has its executor's agent started. Most small jobs never need one."""

import time

from _spark_plugin import container
from zc_serializer.space import launch, route
from zc_serializer.space.channel import Unavailable
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.plan import Plan

# An agent and its supervisor hold about 60 MB as YARN counts, and tasks need room to grow.
LEAST_ROOM = 3 * 64 << 20
_SECONDS = 10


def has_room(plan: Plan) -> bool:
    limits = container.Limits(plan.memory, container.yarn_size(dict(plan.yarn_settings)))
    return all(room.spare >= LEAST_ROOM for room in container.rooms(limits))


def ask(plan: Plan, dirs: ExecutorDirs) -> None:
    """Has the agent started, without waiting. Raises Unavailable if it will not be."""
    if not launch.is_running(dirs):
        if plan.route != "exchange" and not has_room(plan):
            raise Unavailable(route.NO_ROOM)
        if not launch.wake_daemon():
            raise Unavailable(route.NO_AGENT)


def insist(dirs: ExecutorDirs) -> None:
    """Starts the agent however little memory is spare, and waits until it accepts requests.

    It returns without an error if the agent cannot be started. The next request then fails.
    """
    deadline, pause = time.monotonic() + _SECONDS, 0.002
    while not launch.is_running(dirs) and time.monotonic() < deadline and launch.wake_daemon():
        time.sleep(pause)
        pause = min(2 * pause, 0.1)


def require(plan: Plan, dirs: ExecutorDirs) -> None:
    """As `ask`, but requests can be sent on return."""
    ask(plan, dirs)
    insist(dirs)
