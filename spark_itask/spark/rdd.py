"""The methods of RDD that spark.itask.operators replaces.

The operators that stock builds on these (groupBy, sortBy, subtractByKey, subtract and
intersection) need no replacement. by_position.py has coalesce, and so repartition.
"""

import bisect
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from operator import itemgetter
from typing import Any

from pyspark import RDD
from pyspark.resultiterable import ResultIterable
from pyspark.serializers import BatchedSerializer

from _spark_plugin.host import context, task
from _spark_plugin.host.rdds import (
    Partitioner,
    concatenate,
    default_reducers,
    deserializer_of,
    fail_on_stopiteration,
    partition_by,
    portable_hash,
    sample_draws,
    union_concatenates,
)
from spark_itask.operators import batching, combining, grouping, sorting
from spark_itask.spark.repartitioning import FrameSerializer
from spark_itask.spark.stages import Partial, Unread, run
from zc_serializer.spark.driver import is_on as serializer_is_on

MAX_CANDIDATES = 50_000
"""The keys that the driver may fetch to save sortByKey a pass over its input."""
REPLACEMENTS: dict[str, Callable[..., Any]] = {}
_IMMUTABLE = (str, int, float, bytes, bool, type(None))


def _replaces(function: Callable[..., Any]) -> Callable[..., Any]:
    REPLACEMENTS[function.__name__] = function
    return function


def _then(rdd: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Each partition through `function(*args, records)`, which keeps keys where they are."""
    return rdd.mapPartitions(Partial(function, *args), preservesPartitioning=True)


def _shuffle(rdd: Any, reducers: int, place: Any) -> Any:
    """partitionBy, but without the serializer its batches are bounded by bytes."""
    sc, partitioner = rdd.ctx, Partitioner(reducers, place)
    if rdd.partitioner == partitioner or reducers < 1 or serializer_is_on(sc):
        return rdd.partitionBy(reducers, place)
    codec, is_default = context.pickler(sc), place is portable_hash
    map_side: Any = Partial(batching.keyed_frames, codec.dumps, place, is_default, reducers)
    return partition_by(rdd, reducers, place, map_side, BatchedSerializer(codec))


def _reducers(rdd: Any, wanted: int | None) -> int:
    return wanted or default_reducers(rdd)


# Combining


def _combine(rdd: Any, name: str, functions: tuple[Any, Any, Any], count: Any, place: Any) -> Any:
    aggregator = combining.Aggregator(name, *functions, fail_on_stopiteration)
    reducers = _reducers(rdd, count)
    if rdd.partitioner != Partitioner(reducers, place):
        rdd = _shuffle(_then(rdd, run, combining.combine_early, aggregator), reducers, place)
        aggregator = aggregator.after_shuffle()
    return _then(rdd, run, combining.combine, aggregator)


def _from_zero(zero: Any, function: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    if all(type(part) in _IMMUTABLE for part in (zero if type(zero) is tuple else [zero])):
        return functools.partial(function, zero)
    return lambda value: function(copy.deepcopy(zero), value)


@_replaces
def combineByKey(
    self: Any,
    createCombiner: Any,
    mergeValue: Any,
    mergeCombiners: Any,
    numPartitions: Any,
    partitionFunc: Any,
) -> Any:
    functions = createCombiner, mergeValue, mergeCombiners
    return _combine(self, "combineByKey", functions, numPartitions, partitionFunc)


@_replaces
def reduceByKey(self: Any, func: Any, numPartitions: Any, partitionFunc: Any) -> Any:
    return _combine(self, "reduceByKey", (None, func, func), numPartitions, partitionFunc)


@_replaces
def aggregateByKey(
    self: Any, zeroValue: Any, seqFunc: Any, combFunc: Any, numPartitions: Any, partitionFunc: Any
) -> Any:
    functions = _from_zero(zeroValue, seqFunc), seqFunc, combFunc
    return _combine(self, "aggregateByKey", functions, numPartitions, partitionFunc)


@_replaces
def foldByKey(self: Any, zeroValue: Any, func: Any, numPartitions: Any, partitionFunc: Any) -> Any:
    functions = _from_zero(zeroValue, func), func, func
    return _combine(self, "foldByKey", functions, numPartitions, partitionFunc)


@_replaces
def distinct(self: Any, numPartitions: Any) -> Any:
    pairs = self.mapPartitions(lambda records: zip(records, repeat(None)))
    unique = _combine(pairs, "distinct", (None, None, None), numPartitions, portable_hash)
    return unique.mapPartitions(lambda pairs: map(itemgetter(0), pairs))


# Grouping


def _group(rdds: list[Any], plan: grouping.Grouping, count: Any, place: Any) -> Any:
    first = rdds[0]
    if len(rdds) == 1:
        alike = first.partitioner == Partitioner(_reducers(first, count), place)
    else:
        alike = first.partitioner is not None and first.partitioner == rdds[1].partitioner
    step = (grouping.label,) if alike else (run, grouping.group_early)
    sides = [_then(rdd, *step, plan, side) for side, rdd in enumerate(rdds)]
    if alike or len(sides) == 1 or not union_concatenates(sides):
        pieces = functools.reduce(RDD.union, sides)
    else:
        pieces = concatenate(sides, Unread())
    return _then(_shuffle(pieces, _reducers(pieces, count), place), run, grouping.group, plan)


def _cogroup(rdds: list[Any], count: Any) -> Any:
    plan = grouping.Grouping("cogroup", len(rdds), False, (ResultIterable, False))
    return _group(rdds, plan, count, portable_hash)


def _join(name: str, keep_left: bool, keep_right: bool) -> None:
    def join(self: Any, other: Any, numPartitions: Any) -> Any:
        plan = grouping.Grouping(name, 2, True, (keep_left, keep_right))
        return _group([self, other], plan, numPartitions, portable_hash)

    REPLACEMENTS[name] = join


_join("join", False, False)
_join("leftOuterJoin", True, False)
_join("rightOuterJoin", False, True)
_join("fullOuterJoin", True, True)


@_replaces
def groupByKey(self: Any, numPartitions: Any, partitionFunc: Any) -> Any:
    is_default = partitionFunc is portable_hash
    plan = grouping.Grouping("groupByKey", 1, False, (ResultIterable, True), is_default)
    return _group([self], plan, numPartitions, partitionFunc)


@_replaces
def cogroup(self: Any, other: Any, numPartitions: Any) -> Any:
    return _cogroup([self, other], numPartitions)


@_replaces
def groupWith(self: Any, other: Any, *others: Any) -> Any:
    return _cogroup([self, other, *others], None)


# Sorting


def _bounds(rdd: Any, reducers: int, keyfunc: Any) -> list[Any] | None:
    """Stock's bounds, from the same sample, so that each key lands where stock puts it."""
    wanted, fraction = reducers * 20.0, 1.0
    # Stock counts first. A user's accumulator would notice if that pass were left out.
    if wanted * rdd.getNumPartitions() > MAX_CANDIDATES or task.users_accumulators():
        if not (total := rdd.count()):
            return None
        fraction = min(wanted / total, 1.0)
    draws, survey = sample_draws(), Partial(sorting.survey)

    def candidates(index: int, records: Iterable[Any]) -> Iterator[Any]:
        yield survey(draws(index), wanted, fraction, records)  # type: ignore[operator]

    surveys = rdd.mapPartitionsWithIndex(candidates).collect()
    if not (total := sum(count for count, _ in surveys)):
        return None
    keys = [key for _, kept in surveys for drawn, key in kept if drawn < wanted / total]
    keys.sort(key=keyfunc)
    return [keys[int(len(keys) * index / reducers)] for index in range(1, reducers)]


def _range_placement(bounds: list[Any], ascending: bool, keyfunc: Any) -> Callable[[Any], int]:
    find, last = functools.partial(bisect.bisect_left, bounds), len(bounds)
    if keyfunc is None:
        return find if ascending else lambda key: last - find(key)
    return lambda key: find(keyfunc(key)) if ascending else last - find(keyfunc(key))


@_replaces
def sortByKey(self: Any, ascending: Any, numPartitions: Any, keyfunc: Any) -> Any:
    reducers = _reducers(self, numPartitions)
    if reducers == 1:
        placed = self.coalesce(1) if self.getNumPartitions() > 1 else self
    elif (bounds := _bounds(self, reducers, keyfunc)) is None:
        return self
    else:
        placed = _shuffle(self, reducers, _range_placement(bounds, bool(ascending), keyfunc))
    return _then(placed, run, sorting.sort, "sortByKey", keyfunc, not ascending)


@_replaces
def repartitionAndSortWithinPartitions(
    self: Any, numPartitions: Any, partitionFunc: Any, ascending: Any, keyfunc: Any
) -> Any:
    placed = _shuffle(self, _reducers(self, numPartitions), partitionFunc)
    name = "repartitionAndSortWithinPartitions"
    return _then(placed, run, sorting.sort, name, keyfunc, not ascending)


# Repartitioning


@_replaces
def saveAsPickleFile(self: Any, path: Any, batchSize: Any) -> Any:
    """Stock would store the frames as they are, and the JVM cannot unpickle one that has parts."""
    if not isinstance(deserializer_of(self), FrameSerializer):
        return NotImplemented
    return self.mapPartitions(iter).saveAsPickleFile(path, batchSize)
