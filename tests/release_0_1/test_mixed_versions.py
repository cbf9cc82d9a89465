"""A driver and an executor of different releases fail with the message that says so."""

import pickle
import subprocess
from collections import Counter
from pathlib import Path

import cloudpickle
import pytest

from _spark_plugin.version import VERSION
from spark_itask import ITask, interruptible
from spark_itask.spark.repartitioning import FrameSerializer
from tests.release_0_1 import wheel
from zc_serializer.space.plan import Plan
from zc_serializer.spark.stages import MapSide, ReduceSide

PLAN = Plan("application", "auto", "", (), True, 1)
SENT = {
    "a decorated function": lambda: interruptible(list),
    "an ITask": type("Own", (ITask,), dict.fromkeys(ITask.__abstractmethods__, print)),
    "a repartition": lambda: FrameSerializer(None, 10),
    "a shuffle's map side": lambda: MapSide(PLAN, Counter(), 2, hash, False),
    "a shuffle's reduce side": lambda: ReduceSide(PLAN, Counter()),
}
OLD_DRIVER = """
import sys, cloudpickle, spark_itask.decorator
from zc_serializer.requirement import guarded

exec("def _rebuild(): pass", vars(spark_itask.decorator))  # a module that has moved since

class Function:
    def __reduce__(self):
        return guarded(spark_itask.decorator._rebuild)

cloudpickle.dump(Function(), sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    directory = tmp_path_factory.mktemp("old")
    python = wheel.install(directory)
    (directory / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    return lambda code, given=b"": subprocess.run(
        [python, "-Ec", code], cwd=directory, input=given, capture_output=True
    )


def test_an_old_driver(old_python):
    done = old_python(OLD_DRIVER)
    assert done.returncode == 0, done.stderr
    with pytest.raises(ImportError, match=f"has spark-itask {VERSION}, and the driver uses 0.1.0"):
        pickle.loads(done.stdout)


@pytest.mark.parametrize("what", SENT)
def test_an_old_executor(old_python, what):
    task = cloudpickle.dumps(SENT[what]())
    done = old_python("import pickle, sys; pickle.load(sys.stdin.buffer)", task)
    last = done.stderr.decode().splitlines()[-1]
    assert f"has spark-itask 0.1.0, and the driver uses {VERSION}. Install spark-itask" in last
