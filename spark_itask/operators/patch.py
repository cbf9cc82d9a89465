"""Every change that the operators make to PySpark, and every private name that they rely on.

The methods of RDD are replaced once a process, and act only for a context that has asked for
them. The operators that stock builds on these (groupBy, sortBy, subtractByKey, subtract and
intersection) follow by themselves.
"""

import bisect
import copy
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, combinations, repeat
from operator import itemgetter
from types import FrameType
from typing import Any

import pyspark
from pyspark import RDD

from spark_itask.operators import batching, combining, grouping, sorting
from spark_itask.operators.repartitioning import FrameSerializer
from spark_itask.operators.running import run
from spark_itask.unordered import safe_to_retry
from zc_serializer import task_cost
from zc_serializer.requirement import guarded
from zc_serializer.settings import PluginWarning

MOST_CANDIDATES = 50_000
"""The keys that the driver may fetch to save sortByKey a pass over its input."""

_rdd: Any = sys.modules[RDD.__module__]  # pyspark.rdd in 3.5, pyspark.core.rdd in 4.x
_PRIVATE_NAMES = {
    "": "AutoBatchedSerializer BatchedSerializer CPickleSerializer Partitioner PipelinedRDD "
    "RDDSampler ResultIterable SCCallSiteSync fail_on_stopiteration portable_hash",
    "RDD": "_defaultReducePartitions _is_barrier _reserialize",
}
_NAMES_USED_BY = {
    "PipelinedRDD.__init__": "func _prev_jrdd _prev_jrdd_deserializer _bypass_serializer",
    "RDD.__init__": "_jrdd _jrdd_deserializer partitioner",
    "RDDSampler.initRandomGenerator": "_random",
    "SCCallSiteSync.__enter__": "_call_site",
}
_replacements: dict[str, Callable[..., Any]] = {}


def install(sc: Any) -> None:
    """Switches the operators on for one context."""
    task_cost.request(dict(sc._conf.getAll()), sc.environment)
    sc._itask_operators = _patch()


@functools.cache
def _patch() -> bool:
    if mismatch := _mismatch():
        warnings.warn(
            f"spark.itask.operators does not know PySpark {pyspark.__version__} ({mismatch}), so "
            "Spark's own operators stay in place. It is made for PySpark 3.5 and 4.x.",
            PluginWarning,
            stacklevel=2,
        )
        return False
    for name, replacement in _replacements.items():
        setattr(RDD, name, _dispatching(getattr(RDD, name), replacement))
    return True


def _find(path: str) -> Any:
    return functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), _rdd)


def _mismatch() -> str:
    """The first way in which this PySpark is not what the replacements were written for."""
    for owner, names in _PRIVATE_NAMES.items():
        for path in (f"{owner}.{name}".lstrip(".") for name in names.split()):
            if _find(path) is None:
                return f"it has no {path}"
    for path, names in _NAMES_USED_BY.items():
        used = getattr(getattr(_find(path), "__code__", None), "co_names", ())
        if missing := sorted(set(names.split()) - set(used)):
            return f"{path} has no {missing[0]}"
    if vars(_rdd.ResultIterable([None])) != {"data": [None], "index": 0, "maxindex": 1}:
        return "ResultIterable has other fields"
    for name, replacement in _replacements.items():
        if not hasattr(RDD, name) or _parameters(getattr(RDD, name)) != _parameters(replacement):
            return f"RDD.{name} has other parameters"
    return ""


def _parameters(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)


def _dispatching(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)
    stock_keyfunc = getattr(signature.parameters.get("keyfunc"), "default", None)

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.ctx, "_itask_operators", False):
            try:
                call = signature.bind(self, *args, **kwargs)
            except TypeError:
                return stock(self, *args, **kwargs)
            call.apply_defaults()
            if _is_ordinary(call.arguments):
                if stock_keyfunc and call.arguments["keyfunc"] is stock_keyfunc:
                    call.arguments["keyfunc"] = None
                with _call_site(self.ctx, stock.__name__):
                    result = replacement(*call.args)
                if result is not NotImplemented:
                    return result
        return stock(self, *args, **kwargs)

    return method


def _is_ordinary(arguments: dict[str, Any]) -> bool:
    """Odd arguments go to stock, which makes of them what it always has."""
    others = [arguments.get("other", arguments["self"]), *arguments.get("others", ())]
    count = arguments.get("numPartitions")
    functions = ("func", "seqFunc", "combFunc", "createCombiner", "mergeValue", "mergeCombiners")
    return (
        all(isinstance(other, RDD) for other in others)
        and (count is None or (type(count) is int and count > 0))
        and all(callable(arguments.get(name, id)) for name in (*functions, "keyfunc"))
    )


def _call_site(sc: Any, name: str) -> Any:
    """Names the stage in Spark's UI after the user's line, which stock cannot find from here."""
    sync, ours = _rdd.SCCallSiteSync(sc), (os.path.dirname(pyspark.__file__) + os.sep, __file__)
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        if frame.f_code.co_filename != __file__:
            name = frame.f_code.co_name
        frame = frame.f_back
    sync._call_site = f"{name} at {frame.f_code.co_filename}:{frame.f_lineno}"
    return sync


def _replaces(function: Callable[..., Any]) -> Callable[..., Any]:
    """It gets every argument, defaults included. NotImplemented leaves the call to stock."""
    _replacements[function.__name__] = function
    return function


class _Task:
    """A partial whose executor says so if it lacks this package."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, *args

    def __reduce__(self) -> tuple[Any, ...]:
        return guarded(functools.partial, *self._call)


def _then(rdd: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Each partition through `function(*args, records)`, which keeps keys where they are."""
    return rdd.mapPartitions(_Task(function, *args), preservesPartitioning=True)


def _serializer_is_on(sc: Any) -> bool:
    adapter = sys.modules.get("zc_serializer.spark")
    return adapter is not None and adapter.is_on(sc)


def _shuffle(rdd: Any, reducers: int, place: Any) -> Any:
    """partitionBy, but without the serializer its batches are bounded by bytes."""
    sc, partitioner = rdd.ctx, _rdd.Partitioner(reducers, place)
    if rdd.partitioner == partitioner or reducers < 1 or _serializer_is_on(sc):
        return rdd.partitionBy(reducers, place)
    codec, is_default = sc._unbatched_serializer, place is _rdd.portable_hash
    keyed = _then(rdd, batching.keyed_frames, codec.dumps, place, is_default, reducers)
    keyed._bypass_serializer = True
    pairs = sc._jvm.PairwiseRDD(keyed._jrdd.rdd()).asJavaPairRDD()
    placed = pairs.partitionBy(sc._jvm.PythonPartitioner(reducers, id(place)))
    shuffled: Any = RDD(sc._jvm.PythonRDD.valueOfPair(placed), sc, _rdd.BatchedSerializer(codec))
    shuffled.partitioner = partitioner
    return shuffled


def _reducers(rdd: Any, wanted: int | None) -> int:
    count: int = wanted or rdd._defaultReducePartitions()
    return count


# Combining


def _combine(rdd: Any, name: str, functions: tuple[Any, Any, Any], count: Any, place: Any) -> Any:
    aggregator = combining.Aggregator(name, *functions, _rdd.fail_on_stopiteration)
    reducers = _reducers(rdd, count)
    if rdd.partitioner != _rdd.Partitioner(reducers, place):
        rdd = _shuffle(_then(rdd, run, combining.combine_early, aggregator), reducers, place)
        aggregator = aggregator.after_shuffle()
    return _then(rdd, run, combining.combine, aggregator)


def _from_zero(zero: Any, function: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    if grouping.is_plain(zero):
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
    unique = _combine(pairs, "distinct", (None, None, None), numPartitions, _rdd.portable_hash)
    return unique.mapPartitions(lambda pairs: map(itemgetter(0), pairs))


# Grouping


def _group(rdds: list[Any], plan: grouping.Grouping, count: Any, place: Any) -> Any:
    first = rdds[0]
    if len(rdds) == 1:
        alike = first.partitioner == _rdd.Partitioner(_reducers(first, count), place)
    else:
        alike = first.partitioner is not None and first.partitioner == rdds[1].partitioner
    step = (grouping.label,) if alike else (run, grouping.group_early)
    sides = [_then(rdd, *step, plan, side) for side, rdd in enumerate(rdds)]
    if alike or len(sides) == 1 or not _union_concatenates(sides):
        pieces = functools.reduce(RDD.union, sides)
    else:
        pieces = _concatenate(sides)
    return _then(_shuffle(pieces, _reducers(pieces, count), place), run, grouping.group, plan)


def _union_concatenates(stages: list[Any]) -> bool:
    """The JVM zips inputs that it knows to be partitioned alike, which Python may not know."""
    kept = [stage._prev_jrdd.partitioner() for stage in stages if stage.preservesPartitioning]
    return not (
        any(stage._is_barrier() for stage in stages)
        or any(one.isPresent() and one.equals(other) for one, other in combinations(kept, 2))
    )


class _Unread:
    """A deserializer that leaves the choice of the real one to the task's function."""

    def __reduce__(self) -> tuple[Any, ...]:
        return guarded(_Unread)

    def load_stream(self, stream: Any) -> Iterator[Callable[[Any], Any]]:
        yield lambda deserializer: deserializer.load_stream(stream)


def _concatenate(stages: list[Any]) -> Any:
    """The union of Python stages as one Python stage, so that no record crosses the JVM for it."""
    sc, inputs = stages[0].ctx, [stage._prev_jrdd for stage in stages]
    starts = list(accumulate((jrdd.partitions().size() for jrdd in inputs), initial=0))
    readers = [(stage.func, stage._prev_jrdd_deserializer) for stage in stages]

    def read(index: int, unread: Iterable[Any]) -> Any:
        side = bisect.bisect_right(starts, index) - 1
        function, deserializer = readers[side]
        return function(index - starts[side], next(iter(unread))(deserializer))

    # Not SparkContext.union, which would zip the partitions of inputs that are partitioned alike.
    parents = sc._jvm.PythonUtils.toSeq([jrdd.rdd() for jrdd in inputs])
    union = sc._jvm.org.apache.spark.rdd.UnionRDD(sc._jsc.sc(), parents, inputs[0].classTag())
    deserializer: Any = _Unread()
    return RDD(union.toJavaRDD(), sc, deserializer).mapPartitionsWithIndex(read)


def _cogroup(rdds: list[Any], count: Any) -> Any:
    plan = grouping.Grouping("cogroup", len(rdds), "results", (_rdd.ResultIterable, False))
    return _group(rdds, plan, count, _rdd.portable_hash)


def _join(name: str, keep_left: bool, keep_right: bool) -> None:
    def join(self: Any, other: Any, numPartitions: Any) -> Any:
        plan = grouping.Grouping(name, 2, "join", (keep_left, keep_right))
        return _group([self, other], plan, numPartitions, _rdd.portable_hash)

    _replacements[name] = join


_join("join", False, False)
_join("leftOuterJoin", True, False)
_join("rightOuterJoin", False, True)
_join("fullOuterJoin", True, True)


@_replaces
def groupByKey(self: Any, numPartitions: Any, partitionFunc: Any) -> Any:
    is_default = partitionFunc is _rdd.portable_hash
    plan = grouping.Grouping("groupByKey", 1, "results", (_rdd.ResultIterable, True), is_default)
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
    if wanted * rdd.getNumPartitions() > MOST_CANDIDATES:
        fraction = min(wanted / max(rdd.count(), 1), 1.0)
    sampler, survey = _rdd.RDDSampler(False, fraction, 1), _Task(sorting.survey)

    def candidates(index: int, records: Iterable[Any]) -> Iterator[Any]:
        sampler.initRandomGenerator(index)
        yield survey(sampler._random.random, wanted, fraction, records)  # type: ignore[operator]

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
def coalesce(self: Any, numPartitions: Any, shuffle: Any) -> Any:
    length = min(10, self.ctx._batchSize or 1024)
    if not shuffle or numPartitions is None or length < 0:
        return NotImplemented
    frames = FrameSerializer(_rdd.CPickleSerializer(), length)
    dealt: Any = RDD(
        self._reserialize(frames)._jrdd.coalesce(numPartitions, True), self.ctx, frames
    )
    return safe_to_retry(self, dealt, numPartitions)


@_replaces
def saveAsPickleFile(self: Any, path: Any, batchSize: Any) -> Any:
    """Stock would store the frames as they are, and the JVM cannot unpickle one that has parts."""
    if not isinstance(self._jrdd_deserializer, FrameSerializer):
        return NotImplemented
    return self.mapPartitions(iter).saveAsPickleFile(path, batchSize)
