"""DataPartition, spill files, the partition manager, and what holds when the disk fails."""

import contextlib
import errno
import os
import pickle
import random
import resource
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from operator import add, itemgetter

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_itask import DataPartition, SpillError, interruptible, kernel
from spark_itask.contracts.merging import MergeTable
from spark_itask.runtime.counters import TIMELINE_LENGTH, Sample, TaskCounters
from spark_itask.runtime.partition_manager import PartitionManager
from spark_itask.runtime.record_format import RecordFormat
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.runtime.task import Task, simulate
from spark_itask.spill.sorted_runs import SortedRuns, by_key
from spark_itask.spill.spill_file import SpillFile
from tests.spark_itask.forcing import MB, cut_at, in_child
from tests.spark_itask.starving import starved


@pytest.fixture
def directory(tmp_path):
    with simulate(Task(directories=(str(tmp_path),))):
        yield tmp_path


@given(st.lists(st.sampled_from(["append", "extend", "next", "serialize", "deserialize"])))
def test_a_partition_is_a_queue_wherever_its_records_are(steps):
    partition, added, read = DataPartition(tag="t"), [], []
    for step in steps:
        new = [f"{len(added) + i:030000}" for i in range(4)]
        if step == "append":
            partition.append(new[0])
            added.append(new[0])
        elif step == "extend":
            partition.extend(new)
            added += new
        elif step == "next":
            read += [next(partition)] if partition.has_next() else []
        else:
            getattr(partition, step)()
        assert (partition.cursor, len(partition)) == (len(read), len(added))
    copy = pickle.loads(pickle.dumps(partition))
    assert (copy.tag, read + list(copy)) == ("t", added)
    assert read + list(partition) == added


def test_local_classes_and_lambdas_come_back_as_themselves():
    @dataclass
    class Point:
        x: int

    records = [Point(1), defaultdict(lambda: 7), Point]
    partition = DataPartition(records)
    partition.serialize()
    back = list(partition)
    assert back == records
    assert back[0] is not records[0]
    assert back[1]["missing"] == 7


def test_a_record_that_cannot_be_pickled_is_explained():
    with pytest.raises(pickle.PicklingError, match=r"list must spill .*generator"):
        cut_at([1], interruptible(list, key=id), [(n for n in ()) for _ in range(3)])


def test_disk_full_names_the_directory_and_keeps_the_records(directory, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    partition = DataPartition(range(10_000))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", full)
        with pytest.raises(SpillError, match=f"{directory}: No space left"):
            partition.serialize()
    partition.serialize()
    assert list(partition) == list(range(10_000))


def waiting_partition(loop, pairs):
    partition = DataPartition(pairs)
    return partition, partition.drain


def waiting_run(loop, pairs):
    runs = SortedRuns(loop, by_key(itemgetter(0)))
    runs.add(pairs)
    return runs._runs[0], runs.merged


def waiting_table(loop, pairs):
    table = MergeTable(loop, add)
    table.update(pairs)
    return table, table.merged


@pytest.mark.parametrize("waiting", [waiting_partition, waiting_run, waiting_table])
def test_a_spill_that_runs_out_of_memory_neither_loses_nor_repeats_a_record(waiting):
    """The error may surface in a function that catches it, or in a call that is then replayed."""
    pairs, failed = [(i, "x" * 9000) for i in range(12)], 0
    for nth in range(150):
        with contextlib.suppress(MemoryError), ScaleLoop("spill", Task()) as loop:
            holder, read = waiting(loop, pairs)
            failed += isinstance(starved(nth, holder.serialize), MemoryError)
            assert list(read()) == pairs, nth
    assert failed > 10


def test_disk_fills_in_the_middle_of_a_write(tmp_path):
    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MB, MB))
        return len(list(interruptible(sorted, sorted_by=str)(f"{i:0999}" for i in range(90_000))))

    with pytest.raises(SpillError, match=f"sorted cannot spill to {tmp_path}"):
        in_child(job, 30 * MB, directories=(str(tmp_path),))


def test_a_missing_directory_is_named(tmp_path):
    with pytest.raises(SpillError, match="gone: No such file"):
        cut_at([1], interruptible(list, merge=add), [(1, 1)], directories=(f"{tmp_path}/gone",))


def test_any_damaged_byte_and_any_truncation_is_an_error(directory):
    file = SpillFile("test", Task(directories=(str(directory),)), RecordFormat())
    place = file.write([1, "two", 3.0], 0, positions=b"12345678")
    intact = os.pread(file._descriptor, place[1], 0)
    for at in range(len(intact)):
        os.pwrite(file._descriptor, intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :], 0)
        with pytest.raises(SpillError, match=f"{directory} is damaged"):
            file.read(*place)
        os.ftruncate(file._descriptor, at)
        with pytest.raises(SpillError, match=f"{directory} is damaged"):
            file.read(*place)


def test_a_function_that_swallows_a_damaged_spill_gives_no_short_result(monkeypatch):
    @interruptible(key=abs)
    def forgiving(numbers):
        monkeypatch.setattr(os, "pread", lambda *_: b"")
        with contextlib.suppress(Exception):
            yield from numbers

    with pytest.raises(SpillError, match="damaged"):
        cut_at([5], forgiving, range(50))


def test_heavy_merged_values_keep_their_place():
    pairs = [(i % 30, "x" * (50_000 if i % 3 else 1)) for i in range(90)]
    output, _ = cut_at([7], interruptible(list, merge=add), pairs)
    assert output == [(key, 3 * value) for key, value in pairs[:30]]


def test_spilling_leaves_the_users_random_numbers_alone():
    random.seed(1)
    state = random.getstate()
    cut_at([2], interruptible(sorted, sorted_by=abs), range(20))
    assert random.getstate() == state


@pytest.mark.parametrize(
    "options", [{"sorted_by": tuple}, {"merge": add}, {"key": tuple}, {"replay": True}]
)
def test_open_files_stay_few_however_many_spills(options):
    process = psutil.Process()
    before, most = process.num_fds(), [0]

    def counting(records):
        most[0] = max(most[0], process.num_fds())
        return sorted(records)

    def job(records):
        for record in interruptible(counting, **options)(records):
            most[0] = max(most[0], process.num_fds())
            yield record

    output, stats = cut_at([2], job, [(i, i) for i in range(1000)])
    assert (len(output), stats.calls > 400) == (1000, True)
    assert most[0] - before < 16
    assert process.num_fds() <= before + 1  # the monitor's own


class Waiting:
    def __init__(self, held):
        self.held = held

    def serialize(self):
        self.held = 0


def test_the_manager_spills_the_largest_first_and_leaves_room_to_grow():
    manager, partitions = PartitionManager(), [Waiting(held) for held in (10, 60, 20, 15)]
    manager.max_held = 100
    for partition in partitions:
        manager.grew(partition, partition.held)
    assert [partition.held for partition in partitions] == [10, 0, 20, 15]
    assert manager.reduce() == 45


def test_the_timeline_is_bounded_and_keeps_the_peak():
    counters = TaskCounters()
    for time in range(10 * TIMELINE_LENGTH):
        counters.note_sample(Sample(time, 900 if time == 77 else 1, 1000, time == 5000, "f", "w"))
    timeline = counters.freeze().timeline
    assert len(timeline) <= TIMELINE_LENGTH
    assert [sample.time for sample in timeline if sample.memory == 900] == [77]
    assert [round(sample.time, -3) for sample in timeline if sample.interrupted] == [5000]


@pytest.mark.parametrize(
    ("last", "one_pass"),
    [(None, True), ([None] * 6000, False), ({1}, False)],
    ids=["packed", "with a heavy record", "pickled"],
)
def test_a_pass_takes_as_many_runs_as_it_has_room_to_read(last, one_pass):
    passes = []
    with ScaleLoop("sort", Task()) as loop:
        loop.count = lambda counter, amount=1: passes.append(counter)
        loop.budget.begin_merging = lambda: None
        loop.budget.room, loop.budget.worker.manager.max_held = 4 << 20, 0
        runs = SortedRuns(loop, by_key(itemgetter(0)))
        rows = [
            [(i // 2, run, None) for i in range(200)] + [(999, run, last)] for run in range(200)
        ]
        for run in rows:
            runs.add(run)
        assert list(runs.merged()) == sorted(chain(*rows), key=itemgetter(0))
    assert (not passes) == (one_pass and kernel.NATIVE)
