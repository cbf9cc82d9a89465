"""Brings each key's spilled records together, in order of the key's first appearance."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

from _spark_plugin import collector
from spark_itask.spill.buckets import Bucket, Buckets
from spark_itask.spill.sorted_runs import SortedRuns, by_key
from spark_itask.spill.storage import StorageOwner


def merge_by_key(
    owner: StorageOwner,
    buckets: Buckets,
    merge: Callable[[Bucket, SortedRuns], bool],
    part_weight: Callable[[Bucket], int],
) -> Iterator[Any]:
    """Rows that start with their key's first position, in that order.

    `merge` adds a bucket's rows as one run. If it answers that the bucket does not fit, the bucket
    is split into parts of `part_weight`.
    """
    owner.budget.begin_merging()
    runs = SortedRuns(owner, by_key(itemgetter(0)))
    waiting = buckets.finish()
    while waiting:
        owner.budget.admit()
        bucket = waiting.pop()
        with collector.paused():
            if not merge(bucket, runs):
                waiting += buckets.split(bucket, part_weight(bucket))
    return runs.merged()
