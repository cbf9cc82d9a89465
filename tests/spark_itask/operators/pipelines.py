"""Seeded random pipelines of the operators. Each step takes and gives pairs of (key, text)."""

import operator
import random
import zlib

ODD_KEYS = [None, 1, 1.0, True, 0, False, -1, -2, "", "a", b"a", (), (1, None), (1.0, None), 2**70]


def short(value):
    """Depends on the order and the type of everything in the value."""
    return f"{zlib.crc32(repr(value).encode()):x}"


def source(sc, draw):
    keys = [*ODD_KEYS, *range(draw.choice([0, 60]))]
    draw.shuffle(keys)
    skewed = draw.choices(keys, [1 / rank for rank in range(1, len(keys) + 1)], k=120)
    length = draw.choice([0, 3, 120, 120, 120, 120, 120])
    return sc.parallelize([(key, f"v{i}") for i, key in enumerate(skewed[:length])], 2)


def other(rdd, draw):
    """A second input: small, so that products stay so, and at times partitioned as the first."""
    pairs = source(rdd.context, draw).filter(lambda pair: len(pair[1]) < 3 or pair[1][-1] == "7")
    if rdd.partitioner and draw.random() < 0.6:
        return pairs.partitionBy(rdd.partitioner.numPartitions)
    return pairs


def by_length(key):
    return 0 if key is None else len(key) if hasattr(key, "__len__") else int(key)


def lists(groups):
    return short([list(group) for group in groups])


def append(values, value):
    values.append(value)
    return values


def keyed_by_text(rdd):
    return rdd.map(lambda pair: (short(pair[0])[:2], pair[1]))


STEPS = {
    "reduceByKey": lambda r, n, d: r.reduceByKey(operator.add, n),
    "reduceByKey with a partitionFunc": lambda r, n, d: r.reduceByKey(operator.add, n, by_length),
    "foldByKey": lambda r, n, d: r.foldByKey("", operator.add, numPartitions=n),
    "aggregateByKey": lambda r, n, d: r.aggregateByKey([], append, operator.add, n).mapValues(
        short
    ),
    "combineByKey": lambda r, n, d: r.combineByKey(
        lambda v: [v], append, operator.add, n
    ).mapValues(short),
    "distinct": lambda r, n, d: r.mapValues(lambda v: v[-1]).distinct(n),
    "groupByKey": lambda r, n, d: r.groupByKey(n).mapValues(lambda g: lists([g, g, [len(g)]])),
    "cached groups": lambda r, n, d: r.groupByKey(n, by_length).cache().flatMapValues(iter),
    "groupBy": lambda r, n, d: r.groupBy(lambda p: p[1][-1], n).mapValues(lambda g: lists([g])),
    "cogroup": lambda r, n, d: r.cogroup(other(r, d), n).mapValues(lists),
    "groupWith": lambda r, n, d: r.groupWith(other(r, d), other(r, d)).mapValues(lists),
    "join": lambda r, n, d: r.join(other(r, d), n).mapValues(short),
    "leftOuterJoin": lambda r, n, d: r.leftOuterJoin(other(r, d), n).mapValues(short),
    "rightOuterJoin": lambda r, n, d: r.rightOuterJoin(other(r, d), n).mapValues(short),
    "fullOuterJoin": lambda r, n, d: r.fullOuterJoin(other(r, d), n).mapValues(short),
    "self-join": lambda r, n, d: (s := r.reduceByKey(max, 2)).join(s, n).mapValues(short),
    "subtractByKey": lambda r, n, d: r.subtractByKey(other(r, d), n),
    "subtract": lambda r, n, d: r.subtract(other(r, d), n),
    "intersection": lambda r, n, d: r.intersection(r.filter(lambda pair: pair[1][-1] < "5")),
    "sortByKey": lambda r, n, d: keyed_by_text(r).sortByKey(d.random() < 0.5, n),
    "sortByKey with a keyfunc": lambda r, n, d: keyed_by_text(r).sortByKey(
        d.random() < 0.5, n, lambda key: key[::-1]
    ),
    "sortBy": lambda r, n, d: r.sortBy(lambda p: (by_length(p[0]), p[1][-1]), d.random() < 0.5, n),
    "sort within": lambda r, n, d: r.repartitionAndSortWithinPartitions(
        n, ascending=d.random() < 0.5, keyfunc=by_length
    ),
    "repartition": lambda r, n, d: r.mapValues(str).repartition(n or 2),
    "partitionBy": lambda r, n, d: r.partitionBy(n),
}


def outcome(sc, seed):
    """The steps, every partition's records in order, and how the result says it is partitioned."""
    draw = random.Random(seed)
    names = [draw.choice(list(STEPS)), list(STEPS)[seed % len(STEPS)], draw.choice(list(STEPS))]
    rdd, placed = source(sc, draw), []
    for name in names:
        rdd = STEPS[name](rdd, draw.choice([None, 1, 2, 2, 3]), draw)
        placed.append(rdd.partitioner and [rdd.partitioner.numPartitions, placement(rdd)])
    return names, placed, repr(rdd.glom().collect())


def placement(rdd):
    name = getattr(rdd.partitioner.partitionFunc, "__name__", "")
    return name if name in ("portable_hash", "by_length") else "by range"
