"""A real metadata server and real agents, with idle processes in place of Spark's executors."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import xxhash

from tests.waiting import eventually
from zc_serializer.space.channel import Request
from zc_serializer.space.driver.exchange_space import ExchangeSpace
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.launch import start_supervisor
from zc_serializer.space.plan import VARIABLE, AgentConfig
from zc_serializer.space.worker.reader import ChunkReader
from zc_serializer.space.worker.writer import ChunkWriter

CLUSTER = {
    "spark.master": "spark://127.0.0.1:7077",
    "spark.driver.host": "127.0.0.1",
    "spark.shuffle.io.retryWait": "1s",
}
APART = {**CLUSTER, "spark.shuffle.readHostLocalDisk": "false"}  # bytes travel by gRPC


def ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def put(writer, data, aligned=False):
    return writer.write(data, xxhash.xxh3_64_intdigest(data), aligned)


def get(reader, table, extent):
    fd, offset = reader.open(table, extent)
    return os.pread(fd, extent.length, offset)


class Executor:
    def __init__(self, space, directory):
        self.space, self.directory = space, Path(directory)
        self.directory.mkdir()
        self.jvm = subprocess.Popen(
            [sys.executable, "-ISc", "input()", "org.apache.spark.X", "--hostname", "127.0.0.1"],
            stdin=subprocess.PIPE,
        )
        self.config = AgentConfig.decode(space.environment[VARIABLE])
        with self.inside():
            self.dirs = ExecutorDirs(space.plan)
            self.supervisor = psutil.Process(start_supervisor(self.config.encode(), self.jvm.pid))

    def inside(self):
        """Within this, the test's process is one of this executor's workers."""
        return mock.patch.dict(os.environ, SPARK_LOCAL_DIRS=str(self.directory))

    def writer(self, attempt, reducers=4):
        with self.inside():
            return ChunkWriter(self.space.plan, attempt, reducers)

    def reader(self):
        with self.inside():
            return ChunkReader(self.space.plan)

    def ask(self, verb, **arguments):
        return Request(self.dirs, verb, **arguments).answer(20)[0]

    def commit(self, attempt):
        """Writes a map's index, as Spark does when the task ends. Returns its path."""
        index = self.directory / "0c" / f"shuffle_0_{attempt}_0.index"
        index.parent.mkdir(exist_ok=True)
        index.touch()
        self.ask("describe")  # returns once the agent has seen it
        return index

    def run_map(self, attempt, *payloads, aligned=False):
        writer = self.writer(attempt)
        extents = [put(writer, payload, aligned) for payload in payloads]
        writer.close(True)
        return writer.table(), extents, self.commit(attempt)

    def files(self, pattern="*.chunk"):
        return sorted(path for root in self.dirs.chunk_dirs for path in Path(root).glob(pattern))

    def agent(self):
        return eventually(lambda: [p for p in self.supervisor.children() if not ended(p)])[0]

    def kill(self):
        self.jvm.kill()
        self.jvm.communicate()

    def close(self):
        self.kill()
        with suppress(psutil.NoSuchProcess):
            self.supervisor.terminate()
            self.supervisor.wait(20)


@contextmanager
def rig(directory, conf=(), executors=1, hosts=(), collect=lambda: None):
    """Yields the space and then its executors."""
    with ExitStack() as stack:
        space = ExchangeSpace({"spark.master": "local[2]", **dict(conf)}, collect, lambda: hosts)
        stack.callback(space.stop)
        members = []
        for _ in range(executors):
            members.append(Executor(space, Path(directory, f"blockmgr-{os.urandom(4).hex()}")))
            stack.callback(members[-1].close)
        yield space, *members
