"""What one attempt leaves for the next, and what that one makes of it."""

import errno

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_itask.errors import is_out_of_memory
from spark_itask.requeues.attempts import Attempt, AttemptFiles, Lesson, Outcome

FRESH, USED = Attempt(Outcome.OUT_OF_MEMORY), Attempt(Outcome.OUT_OF_MEMORY, fresh=False)
OTHER = Attempt(Outcome.OTHER_ERROR)


@pytest.mark.parametrize(
    "earlier, slices",
    [
        ([], False),
        ([USED], False),
        ([None], False),
        ([OTHER, OTHER, OTHER], False),
        ([Attempt(Outcome.RUNNING)], False),
        ([FRESH], True),
        ([Attempt(Outcome.DIED)], True),
        ([USED, USED], True),
        ([None, None], True),
    ],
)
def test_batches_stay_whole_until_they_may_be_at_fault(earlier, slices):
    assert Lesson(earlier).slices == slices


@given(st.integers(0, 999), st.integers(2, 1000), st.sampled_from(list(Outcome)[1:3]))
def test_a_row_that_cannot_fit_is_found_by_the_second_sliced_attempt(bad, size, outcome):
    earlier = [Attempt(outcome)]
    while True:
        lesson, start = Lesson(earlier), 0
        while start + (rows := lesson.narrow(start, size)) <= bad:
            start += rows
        failure = Attempt(outcome, sliced=True, start=start, rows=rows)
        if lesson.is_final(failure, can_slice=True):
            break
        earlier.append(failure)
    assert (len(earlier), failure.start, failure.rows) == (2, bad, 1)


def test_records_tell_a_dead_attempt_from_one_that_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    dead, running, done = (AttemptFiles(1, 2, 3, number) for number in range(3))
    for records in (dead, running, done):
        records.write(Attempt(sliced=True, start=5, rows=7))
    dead.close(keep=True)
    done.close(keep=False)
    first, second, third = AttemptFiles(1, 2, 3, 3).earlier()
    assert first == Attempt(Outcome.DIED, sliced=True, start=5, rows=7)
    assert (second.outcome, third) == (Outcome.RUNNING, None)


@pytest.mark.parametrize("other", [Outcome.OUT_OF_MEMORY, Outcome.RUNNING])
def test_a_step_that_spark_killed_with_its_task_is_not_blamed(tmp_path, monkeypatch, other):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    for number in range(2):
        for function, outcome in (1, Outcome.RUNNING), (2, other):
            records = AttemptFiles(1, function, 3, number)
            records.write(Attempt(outcome))
            records.close(keep=True)
    earlier = AttemptFiles(1, 1, 3, 2).earlier()
    assert not (earlier[1].ran_out and Lesson(earlier).is_final(earlier[1], can_slice=False))


def test_a_stages_size_is_kept_for_its_function_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    AttemptFiles(1, 2, 0, 0).slice_stage("size")
    AttemptFiles(1, 2, 1, 0).slice_stage()
    assert AttemptFiles(1, 2, 2, 0).stage_size() == "size"
    assert (
        not AttemptFiles(1, 3, 2, 0).stage_is_sliced()
        and not AttemptFiles(2, 2, 2, 0).stage_is_sliced()
    )


def test_records_without_a_disk_know_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path / "gone"))
    records = AttemptFiles(1, 2, 3, 1)
    records.write(Attempt())
    records.slice_stage("size")
    assert (records.earlier(), records.stage_size()) == ([None], None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "[enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory",
        "[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Failed to allocate memory",
        "[ONNXRuntimeError] : 1 : FAIL : Load model from m.onnx failed:std::bad_alloc",
        "Unknown error: Wrapping some text failed",
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "RESOURCE_EXHAUSTED: OOM when allocating tensor",
        "libtorch_cpu.so: failed to map segment from shared object",
        "can't start new thread",
        "Failed to launch worker thread: Resource temporarily unavailable",
        "realloc of size 1024 failed",
    ],
)
def test_each_librarys_words_for_a_refused_allocation(text):
    assert is_out_of_memory(RuntimeError(text))


def test_other_errors_are_not_taken_for_one():
    assert is_out_of_memory(OSError(errno.ENOMEM, "x"))
    for text in "429 RESOURCE_EXHAUSTED", "allocation of order 17 failed", "a room when busy":
        assert not is_out_of_memory(RuntimeError(text))
    for error in (
        ValueError("Out of memory"),
        KeyError("out of memory"),
        OSError(errno.ENOSPC, "full"),
    ):
        assert not is_out_of_memory(error)
