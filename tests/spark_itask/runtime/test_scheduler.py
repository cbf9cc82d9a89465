"""The scheduler's decisions from plain values, and real processes that share a worker table."""

import os
import time
from operator import itemgetter

import psutil
import pytest

from _spark_plugin.settings import Settings
from spark_itask import interruptible
from spark_itask.runtime import scheduler
from spark_itask.runtime.scheduler import STALL, decide
from spark_itask.runtime.task import Task, simulate
from spark_itask.runtime.worker_table import Rank, Row, State, WorkerTable
from tests.spark_itask.forcing import MB, finish, start
from tests.waiting import eventually

NOW = 100.0


def row(attempt, state=State.RUNNING, **fields):
    defaults = {"resident": 10, "base": 10, "need": 20, "began": attempt, "progressed": NOW}
    return Row(attempt, state, **{**defaults, **fields})


def running(rows, budget):
    return [
        own.attempt
        for own in rows
        if own.state != State.IDLE
        and decide(own, [other for other in rows if other is not own], budget, NOW).run
    ]


def test_running_tasks_share_what_idle_workers_leave():
    others = [row(2), row(3, State.IDLE, resident=80, base=80)]
    assert decide(row(1), others, 300, NOW).available == 100


def test_a_newcomer_waits_until_a_reservation_has_shrunk():
    assert not decide(row(2), [row(1, reserved=285)], 300, NOW).run
    assert decide(row(2), [row(1, reserved=150)], 300, NOW).available == 140


def test_the_youngest_are_parked_first_and_mergers_last():
    assert running([row(1), row(2), row(3)], 75) == [1, 2]
    assert running([row(1), row(2, rank=Rank.FINISHING), row(3, rank=Rank.MERGER)], 75) == [2, 3]


def test_one_task_always_runs():
    assert running([row(1, State.PARKED), row(2, State.PARKED)], 5) == [1]


def test_a_barrier_task_is_never_parked():
    assert running([row(1, rank=Rank.BARRIER), row(2, rank=Rank.BARRIER), row(3)], 5) == [1, 2]


def test_the_workers_of_one_attempt_run_together():
    assert running([row(1), row(2), row(1, began=9)], 55) == [1, 1]


def test_resuming_takes_more_room_than_staying():
    assert running([row(1), row(2)], 61) == [1, 2]
    assert running([row(1), row(2, State.PARKED)], 61) == [1]


def test_a_task_is_resumed_when_nothing_progresses():
    assert decide(row(2, State.PARKED), [row(1, progressed=NOW - STALL - 1)], 40, NOW).run


def work(directory, attempt, hold_at=None, log=None):
    """Sorts 80 MB under a shared 120 MB. It stops for good at record `hold_at`."""
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        scheduler.LOG_EVERY = 0.1

    def records():
        for i in range(80_000):
            while i == hold_at:
                (directory / f"holding-{attempt}").touch()
                time.sleep(1)
            yield -i, f"{i:01000}"

    task = Task(Settings(120 * MB), attempt=attempt, directories=(str(directory),))
    with simulate(task):
        output = interruptible(sorted, sorted_by=itemgetter(0))(records())
        assert [key for key, _ in map(itemgetter(0, 0), output)] == list(range(-79_999, 1))
    return task.counters.freeze()


@pytest.fixture
def hog(tmp_path):
    """This process's row in the worker table, as an older task that has the whole budget."""
    worker_table = WorkerTable(str(tmp_path))

    def publish(own=None):
        busy = Row(0, State.RUNNING, reserved=120 * MB, need=100 * MB, progressed=float("inf"))
        with worker_table.exchange(own or busy) as others:
            return others

    yield publish
    worker_table.close()


def states(rows):
    return [row.state for row in rows]


def test_a_parked_task_says_so_and_resumes_on_grow(tmp_path, hog):
    hog()
    log = tmp_path / "log"
    child = start(work, tmp_path, 1, None, log)
    eventually(lambda: log.exists() and log.read_text().count("has been parked for") > 1, 60)
    assert states(hog(Row())) == [State.PARKED]
    stats = finish(*child)
    assert stats.parks == 1
    assert stats.seconds_parked > 1
    assert log.read_text().count("the memory limit is 120 MB, from spark.itask.memory") == 1


def test_worker_killed_while_parked(tmp_path, hog):
    hog()
    victim, survivor = start(work, tmp_path, 1)[0], start(work, tmp_path, 2)
    eventually(lambda: states(hog()) == [State.PARKED] * 2, 60)
    victim.kill()
    victim.join()
    assert [other.attempt for other in hog(Row())] == [2]
    assert finish(*survivor).records == 80_000


def test_worker_killed_with_spills_open_gives_back_its_share_and_its_files(tmp_path, hog):
    victim, _ = start(work, tmp_path, 1, 70_000)
    eventually((tmp_path / "holding-1").exists, 60)
    spills = [
        link for link in os.scandir(f"/proc/{victim.pid}/fd") if "deleted" in os.readlink(link)
    ]
    assert any(str(tmp_path) in os.readlink(link) for link in spills)
    assert hog(Row())[0].reserved > psutil.Process(victim.pid).memory_info().rss // 2
    victim.kill()
    victim.join()
    assert hog(Row()) == []
    assert finish(*start(work, tmp_path, 2)).parks == 0
    assert sorted(os.listdir(tmp_path)) == ["holding-1", "spark-itask.workers"]


@pytest.mark.slow(in_ci=True)
def test_too_many_workers_for_the_budget_all_finish(tmp_path):
    children = [start(work, tmp_path, attempt) for attempt in range(1, 7)]
    results = [finish(*child) for child in children]
    assert [stats.records for stats in results] == [80_000] * 6
