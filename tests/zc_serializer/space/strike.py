"""A shuffle on real executors that pauses at a chosen phase, so that a fault strikes just there."""

import os
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

import zc_serializer.spark.driver
from tests.waiting import eventually
from tests.zc_serializer.space.rig import ended
from zc_serializer.space.worker.diagnosis import diagnose

PHASES = ["write", "between", "read"]
MAPS = REDUCERS = 4
RECORDS = 20_000  # a map
CONF = {
    "spark.zc.route": "exchange",
    "spark.zc.chunkSize": "1m",
    "spark.shuffle.io.retryWait": "1s",
    "spark.shuffle.io.maxRetries": "1",
    "spark.executor.heartbeatInterval": "1s",
}


def records(part):
    for i in range(part * RECORDS, (part + 1) * RECORDS):
        yield f"key{i}", (i, b"%9d" % i * 4000 if i % 500 == 0 else None)


def digest(pairs):
    """Changes if a record is dropped, doubled or altered."""
    yield sum(zlib.crc32(repr(pair).encode()) + (1 << 32) for pair in pairs)


def source(sc):
    return sc.parallelize(range(MAPS), MAPS).flatMap(records)


def answer(pairs):
    return pairs.partitionBy(REDUCERS).mapPartitions(digest).collect()


def blocks_a_record(sc):
    """The growth of a reducer's heap for each pair that it holds. Half have been fetched."""

    def hold(pairs):
        before = sys.getallocatedblocks()
        held = list(pairs)
        yield (sys.getallocatedblocks() - before) / len(held)

    before = zc_serializer.stats(sc).fetched_bytes
    pairs = sc.range(300_000, numSlices=MAPS).map(lambda i: (f"key{i}", i + 1000))
    blocks = pairs.partitionBy(2).mapPartitions(hold).max()
    assert zc_serializer.stats(sc).fetched_bytes > before
    return blocks


class Job:
    def __init__(self, sc, signals, phase):
        self.sc, self.signals, self.phase = sc, Path(signals), phase
        arrived, go = f"{signals}/arrived", f"{signals}/go"

        def pause(pairs):
            for i, pair in enumerate(pairs):
                # The first task to come this far waits, and the others run on.
                if i == RECORDS // 2:
                    with suppress(FileExistsError):
                        os.symlink(str(os.getpid()), arrived)
                        deadline = time.monotonic() + 100
                        while not os.path.exists(go) and time.monotonic() < deadline:
                            time.sleep(0.01)
                yield pair

        mapped = source(sc).mapPartitions(pause) if phase == "write" else source(sc)
        self.shuffled = mapped.partitionBy(REDUCERS)
        read = self.shuffled.mapPartitions(pause) if phase == "read" else self.shuffled
        self.digests = read.mapPartitions(digest)

    def run(self, fault):
        """Calls `fault(worker)` at the phase, with a worker that is at work if there is one."""
        if self.phase == "between":
            # Spark ends a worker that has not read all of its input.
            ((pid, _),) = self.sc.runJob(self.shuffled, lambda p: [(os.getpid(), len([*p]))], [0])
            fault(psutil.Process(pid))
            return self.digests.collect()
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(self.digests.collect)
            try:
                eventually(lambda: (self.signals / "arrived").is_symlink() or result.done(), 60)
                fault(psutil.Process(int(os.readlink(self.signals / "arrived"))))
            finally:
                (self.signals / "go").touch()
            try:
                return result.result(120)
            except TimeoutError:
                self.sc.cancelAllJobs()
                raise


def started(word):
    """The live processes that this test run started, directly or not, with this in a command."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if word in " ".join(process.cmdline()) and not ended(process):
                found.append(process)
    return found


def executor_of(worker):
    return next(process for process in worker.parents() if process.name() == "java")


def kill_agents():
    both = started("space.agent.supervisor")
    agents = [process for process in both if process.parent() in both]
    assert agents
    for agent in agents:
        agent.kill()


def kill_server(_):
    (server,) = started("space.driver.metadata_server")
    server.kill()


def delete(chunks):
    assert chunks
    for path in chunks:
        path.unlink(missing_ok=True)


def damage(chunks):
    assert chunks
    for path in chunks:
        with suppress(FileNotFoundError):
            mode = path.stat().st_mode
            path.chmod(0o600)
            with path.open("r+b") as file:
                for offset in range(100, path.stat().st_size, 8192):
                    os.pwrite(file.fileno(), b"damage", offset)
            path.chmod(mode)


def cancel(sc):
    sc.cancelAllJobs()
    eventually(lambda: not sc.statusTracker().getActiveJobsIds())


# Each takes the context, whose `chunks()` lists the chunk files, and a worker.
FAULTS = {
    "job_cancelled": lambda sc, worker: cancel(sc),
    "worker_killed": lambda sc, worker: worker.kill(),
    "agent_killed": lambda sc, worker: kill_agents(),
    "chunk_deleted": lambda sc, worker: delete(sc.chunks()),
    "chunk_damaged": lambda sc, worker: damage(sc.chunks()),
    "executor_killed": lambda sc, worker: executor_of(worker).kill(),
}


def reports(sc):
    plan = zc_serializer.spark.driver.plan(sc)
    return sc.parallelize(range(2), 2).map(lambda _: diagnose(plan)).collect()


def recovered(sc):
    """Maps go inline for a moment after an agent has died, until its port answers again."""
    return eventually(lambda: not any(report["problem"] for report in reports(sc)), 60)


def survive(sc, signals, fault, phase):
    """The job's answer, having checked that chunks were in use and that the fault was felt."""
    eventually(lambda: zc_serializer.spark.driver.plan(sc).executors == 2, 60)
    recovered(sc)
    job, before = Job(sc, signals, phase), zc_serializer.stats(sc).exchange_records
    if fault == "job_cancelled" and phase != "between":
        with pytest.raises(Exception, match="cancel"):
            job.run(partial(FAULTS[fault], sc))
        result = job.digests.collect()
    else:
        result = job.run(partial(FAULTS[fault], sc))
    written = zc_serializer.stats(sc).exchange_records - before
    assert written > (MAPS * RECORDS if fault.startswith("chunk") else 0)
    return result
