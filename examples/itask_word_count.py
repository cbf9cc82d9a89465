"""The ITask paper's word count: a map task and a merger, written with the paper's model.

spark-submit --conf spark.executor.pyspark.memory=200m examples/itask_word_count.py FILE
"""

import sys
from collections import Counter, defaultdict
from operator import add

from spark_itask import DataPartition, ITask, MITask, stats

GROUPS = 16


def push_by_word(task: ITask, counts: Counter[str], parent: object = None) -> None:
    """Tags each count by its word, so that all counts of a word meet in one merge."""
    groups = defaultdict(list)
    for pair in counts.items():
        groups[hash((parent, pair[0])) % GROUPS].append(pair)
    counts.clear()
    for group in sorted(groups):
        task.push(DataPartition(groups.pop(group), tag=(parent, group)))


class CountWords(ITask):
    def initialize(self) -> None:
        self.counts: Counter[str] = Counter()

    def process(self, line: str) -> None:
        self.counts.update(line.split())

    def interrupt(self) -> None:
        push_by_word(self, self.counts)

    def cleanup(self) -> None:
        push_by_word(self, self.counts)


class MergeCounts(MITask):
    def initialize(self) -> None:
        self.counts: Counter[str] = Counter()

    def process(self, pair: tuple[str, int]) -> None:
        self.counts[pair[0]] += pair[1]

    def interrupt(self) -> None:
        # This tag has too many words for memory, so its counts go to finer tags.
        push_by_word(self, self.counts, parent=self.tag)

    def cleanup(self) -> None:
        for pair in self.counts.items():
            self.emit(pair)
        self.counts.clear()


word_count = CountWords().then(MergeCounts())


def main(path: str) -> None:
    from pyspark import SparkContext

    with SparkContext(appName="ITask word count") as sc:
        counts = sc.textFile(path).mapPartitions(word_count).reduceByKey(add)
        for word, count in counts.takeOrdered(10, key=lambda pair: (-pair[1], pair[0])):
            print(f"{count:>10,} {word}")
        print(f"{stats(sc).interrupts} interrupts, {stats(sc).bytes_spilled:,} bytes spilled")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: itask_word_count.py FILE")
    main(sys.argv[1])
