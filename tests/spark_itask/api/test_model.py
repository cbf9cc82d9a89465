"""ITask, MITask and chains."""

import pickle
from collections import Counter

import cloudpickle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.itask_word_count import word_count
from spark_itask import BrokenPromiseError, DataPartition, ITask, MITask, current_slice
from tests.spark_itask.forcing import MB, cut_at, in_child

LENGTHS = st.lists(st.integers(1, 9), min_size=1, max_size=6)


class Recorder(ITask):
    def initialize(self):
        self.emit(f"initialize at {current_slice().offset}")

    def process(self, record):
        self.emit(record)

    def interrupt(self):
        self.emit("interrupt")

    def cleanup(self):
        self.emit("cleanup")


class Tagger(ITask):
    def __init__(self, tags):
        self.tags = tags

    def process(self, number):
        self.push(DataPartition([str(number)], tag=number % self.tags))

    initialize = interrupt = cleanup = lambda self: None


class Concatenate(MITask):
    def initialize(self):
        self.text = ""

    def process(self, text):
        self.text += text

    def interrupt(self):
        self.emit(self.text)

    def cleanup(self):
        self.emit((self.tag, self.text))


def test_the_scale_loop_calls_the_four_methods_in_order():
    output, _ = cut_at([2], Recorder(), "abc")
    assert output == ["initialize at 0", "a", "b", "interrupt", "initialize at 2", "c", "cleanup"]
    assert list(Recorder()([])) == ["initialize at 0", "cleanup"]


@given(st.lists(st.integers(0, 20), max_size=40), LENGTHS)
def test_a_merger_gets_each_tag_whole_and_in_order(numbers, lengths):
    chain = pickle.loads(cloudpickle.dumps(Tagger(3).then(Concatenate())))
    output, _ = cut_at(lengths, chain, numbers)
    tags = {number % 3 for number in numbers}
    assert sorted(output) == [
        (tag, "".join(str(n) for n in numbers if n % 3 == tag)) for tag in sorted(tags)
    ]


@given(st.lists(st.text("abc ", max_size=12), max_size=30), LENGTHS)
def test_the_papers_word_count(lines, lengths):
    output, _ = cut_at(lengths, word_count, lines)
    assert sorted(output) == sorted(Counter(" ".join(lines).split()).items())


@pytest.mark.slow(in_ci=True)
def test_the_papers_word_count_under_a_real_limit():
    def job():
        counts = word_count(f"the {i % 400_000:060}" for i in range(800_000))
        return Counter(count for _, count in counts)

    output, stats = in_child(job, spare=32 * MB)
    assert output == {800_000: 1, 2: 400_000}
    assert stats.functions["CountWords"].interrupts
    assert stats.bytes_spilled > 32 * MB


def test_one_instance_twice_in_a_chain():
    task = Tagger(2)

    class Parse(Tagger):
        def process(self, text):
            self.emit(int(text) + 1)

    assert cut_at([2], task.then(Parse(0)).then(task), range(5))[0] == list("12345")


def test_output_far_larger_than_one_record_is_spilled():
    class Explode(Tagger):
        def process(self, count):
            for i in range(count):
                self.emit(f"{i:01000}")

    output, _ = in_child(lambda: sum(map(len, Explode(0)([100_000]))), spare=32 * MB)
    assert output == 100_000_000


def test_a_merger_cannot_reopen_a_finished_tag():
    class Misdirect(Concatenate):
        def interrupt(self):
            self.push(DataPartition([self.text], tag=0))

    with pytest.raises(BrokenPromiseError, match="tag 0, which is already merged"):
        cut_at([2], Tagger(2).then(Misdirect()), [0, 1, 1, 1, 1])


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="an instance of an ITask"):
        Recorder().then(Concatenate)
    with pytest.raises(TypeError, match="takes a DataPartition"):
        Recorder().push([1])
    with pytest.raises(RuntimeError, match="only while it runs"):
        Recorder().emit(1)
