"""When the agent starts. PySpark's daemon is real, and the test's process plays its worker."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import cloudpickle
import psutil
import pytest

from tests.waiting import eventually
from tests.zc_serializer.space.rig import APART, CLUSTER, Executor, ended, get, put, rig
from zc_serializer.shuffle.reader import ShuffleReader
from zc_serializer.shuffle.writer import ShuffleWriter
from zc_serializer.space import launch, route
from zc_serializer.space.channel import Unavailable
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.worker.diagnosis import diagnose

MB = 1 << 20
NO_ROOM = {"spark.itask.memory": "64m"}
JVM = """
import subprocess, sys
daemon = subprocess.Popen([sys.executable, "-m", "pyspark.daemon"], stdin=-1, stdout=-1)
daemon.stdout.read(4)
print(daemon.pid, flush=True)
input()
"""


class Unstarted(Executor):
    def __init__(self, space, directory):
        self.space, self.directory = space, Path(directory)
        self.directory.mkdir()
        self.jvm = subprocess.Popen(
            [sys.executable, "-ISc", JVM, "org.apache.spark.X", "--hostname", "127.0.0.1"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **space.environment, "SPARK_LOCAL_DIRS": str(directory)},
        )
        self.daemon = psutil.Process(int(self.jvm.stdout.readline()))
        with self.inside():
            self.dirs = ExecutorDirs(space.plan)

    def inside(self):
        variables = {"SPARK_LOCAL_DIRS": self.directory, "SPARK_ZC_DAEMON": self.daemon.pid}
        return mock.patch.dict(os.environ, {name: str(own) for name, own in variables.items()})

    def close(self):
        family = [self.daemon, *self.daemon.children(recursive=True)]
        self.kill()
        eventually(lambda: all(map(ended, family)))


@contextmanager
def unstarted(directory, conf=(), executors=0, hosts=()):
    """Yields an executor that has no agent, as one of its workers, and then those that have one."""
    with rig(directory, conf, executors, hosts) as (space, *others), ExitStack() as stack:
        stack.callback((own := Unstarted(space, directory / "blockmgr")).close)
        stack.enter_context(own.inside())
        yield own, *others


def shuffle(executor, attempt, values):
    """The map's counts, having checked that a reducer gets its records in order."""
    writer = ShuffleWriter(executor.writer(attempt, 1), 1, cloudpickle, cloudpickle.dumps)
    sent = []

    def records():
        for value in values(writer.counts):
            sent.append((len(sent), value))
            yield sent[-1]

    handles = [handle for _, handle in writer.write(records(), hash, False)]
    assert list(ShuffleReader(executor.reader(), lambda _: None).read(handles)) == sent
    return writer.counts


def until_chunks(size):
    def values(counts):
        for _ in range(20_000):
            yield from (os.urandom(size) for _ in range(10_000 // size))
            if counts["exchange_bytes"] > MB:
                return
            time.sleep(0.001)

    return values


def test_a_local_agent_starts_after_a_large_shuffle_and_takes_its_chunks_over(tmp_path):
    with unstarted(tmp_path) as (executor,):
        assert shuffle(executor, 1, lambda _: range(1000))["exchange_records"] == 1000
        running, large = executor.writer(2), executor.writer(3)
        kept, extent = put(running, b"kept"), put(large, b"a" * 3 * MB)
        large.close(True)
        assert not executor.daemon.children()
        reader = executor.reader()
        assert get(reader, large.table(), extent) == b"a" * 3 * MB
        reader.close()
        eventually(lambda: launch.is_running(executor.dirs))
        executor.commit(3).unlink()
        eventually(lambda: not executor.files("3-*.chunk"))
        leased = put(running, b"b" * 2 * MB)
        found = [get(executor.reader(), running.table(), own)[:4] for own in (kept, leased)]
        assert found == [b"kept", b"bbbb"] and not executor.files("*.spare")


def test_without_room_only_a_few_local_chunks_are_written(tmp_path):
    with unstarted(tmp_path, NO_ROOM) as (executor,):
        counts = shuffle(executor, 1, lambda _: (os.urandom(100) for _ in range(40_000)))
        assert counts["exchange_records"] and counts[f"fallback:no_room:{route.NO_ROOM}"]
        with pytest.raises(Unavailable, match="too little memory"):
            for attempt in range(2, 100):
                put(writer := executor.writer(attempt), b"x")
                writer.close(True)
        report = diagnose(executor.space.plan)
        assert (report["reason"], report["problem"]) == (route.NO_ROOM, "")
        assert not executor.daemon.children()


@pytest.mark.parametrize(("hosts", "size"), [("aa", 100), ("ab", 10_000)])
def test_a_map_goes_inline_until_the_agent_that_it_needs_has_started(tmp_path, hosts, size):
    with unstarted(tmp_path, CLUSTER, hosts=hosts) as (executor,), ExitStack() as stack:
        small = shuffle(executor, 1, lambda _: range(1000 if hosts == "aa" else 300_000))
        assert small[f"fallback:faster:{route.NOT_STARTED}"] and not executor.daemon.children()
        plan = executor.space.plan  # from before the other executor's agent started
        stack.callback(Executor(executor.space, tmp_path / "other").close)
        stack.enter_context(mock.patch.object(type(executor.space), "plan", plan))
        counts = shuffle(executor, 2, until_chunks(size))
        assert counts["inline_bytes"] > MB // 2 and counts["exchange_bytes"] > MB


def test_once_one_executor_has_an_agent_any_task_starts_its_own(tmp_path):
    with unstarted(tmp_path, APART, 1, "ab") as (executor, _):
        eventually(lambda: executor.space.plan.has_agents)
        assert executor.writer(1).route.reason == route.STARTING
        eventually(lambda: executor.writer(2).route.blobs)


def test_without_room_a_map_stays_inline_but_a_reducer_gets_its_agent(tmp_path):
    with unstarted(tmp_path, CLUSTER | NO_ROOM, 1, "aa") as (executor, owner):
        counts = shuffle(executor, 1, lambda _: (os.urandom(10_000) for _ in range(300)))
        assert not counts["exchange_bytes"] and counts[f"fallback:no_room:{route.NO_ROOM}"]
        assert not executor.daemon.children()
        table, (extent,), _ = owner.run_map(2, b"theirs")
        assert get(executor.reader(), table, extent) == b"theirs"


def test_the_exchange_route_starts_the_agent_whatever_the_room(tmp_path):
    with unstarted(tmp_path, APART | NO_ROOM | {"spark.zc.route": "exchange"}) as (executor,):
        assert not executor.daemon.children()
        assert shuffle(executor, 1, lambda _: range(10))["exchange_records"] == 10


def test_the_start_up_hook_needs_no_library(tmp_path):
    """Python may not have put them on its path yet."""
    variables = ["SPARK_ZC_SPACE", "SPARK_ITASK_WORKER_START", "SPARK_LOCAL_DIRS"]
    code = "import sys; assert not {'xxhash', 'lz4', 'psutil'} & {*sys.modules}"
    environment = {**os.environ, **dict.fromkeys(variables, str(tmp_path))}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
