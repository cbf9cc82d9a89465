"""What to do about each reason for which records leave the fastest route."""

import re

_ADVICE = {
    r"spark\.zc\.route is inline": "Remove that setting to let the plugin choose.",
    r"compact form|Spark fetches faster|link between executors": (
        "Nothing: inline is the faster route here. spark.zc.route=exchange overrules the choice."
    ),
    r"has been reached yet|not registered yet": (
        "Nothing, if it is only the first shuffle. If it lasts, run spark-itask doctor."
    ),
    r"outlive their executor|removes executors|moves the shuffle files|hides which task": (
        "Nothing, if you need that setting: inline is safe with it, and still faster than stock."
    ),
    r"encryption": "Nothing: inline records get Spark's encryption.",
    r"maxFailures": "Set spark.task.maxFailures to 2 or more.",
    r"needs Linux": "Nothing on this system. Linux executors get the exchange route.",
    r"C extension": "Install a wheel on every executor; spark-itask doctor shows which lack it.",
    r"chunk directory": "Point spark.zc.dir at a local disk with room, writable by executors.",
    r"used up": "Let go of shuffled RDDs that are done with, so that Spark releases their chunks.",
    r"open files": "Raise the executors' limit on open files (ulimit -n).",
    r"pickled whole": "Put a shared value in sc.broadcast; flatten a deeply nested one.",
    r"its own serializer": "Create the SparkContext without serializer=.",
    r"\bport\b": "Open the port, then run spark-itask doctor to see which hosts it reaches.",
}
GENERAL = "Results are not affected. Run spark-itask doctor with this application's options."


def advise(reason: str) -> str:
    return next((todo for sign, todo in _ADVICE.items() if re.search(sign, reason)), GENERAL)
