"""What an executor can say of its own place in the exchange space."""

import time
from typing import Any

from zc_serializer.space import route
from zc_serializer.space.channel import Request, Unavailable
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.plan import Plan
from zc_serializer.space.worker import agent_start


def diagnose(plan: Plan, seconds: float = 5) -> dict[str, Any]:
    """Runs in a task, and waits up to `seconds` for the agents to have tried each other's ports.

    `problem` is a sentence if something is wrong, and empty if the route is only a slower one.
    """
    report = {"address": "", "members": 0, "reached": [], "unreachable": [], "problem": ""}
    chosen = route.settled(plan)
    if not plan.obstacle:
        dirs, deadline = ExecutorDirs(plan), time.monotonic() + seconds
        try:
            agent_start.require(plan, dirs)
            while True:
                view = route.View.unpack(Request(dirs, "view").answer(10)[0])
                met = view.members >= plan.executors and (view.verified or view.members == 1)
                if met or view.trouble or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
            report |= Request(dirs, "describe").answer(10)[0]
            report |= {"members": view.members, "problem": view.trouble or report["problem"]}
        except Unavailable as error:
            chosen = route.inline(error.reason)
            report["problem"] = "" if error.reason == route.NO_ROOM else error.reason
        else:
            chosen = chosen or route.choose(plan, view, reducers=1)
    if report["problem"] or not chosen:
        chosen = route.inline(str(report["problem"]))
    name = "inline" if chosen.reason else "exchange"
    return {"route": name, "blobs": chosen.blobs, "reason": chosen.reason, **report}
