"""No ordinary set of keys piles up in a table or in a bucket."""

import operator
import random

import pytest

from spark_itask.kernel import portable

native = pytest.importorskip("spark_itask._native")

COUNT = 6000
FIBONACCI = [1, 2]
while FIBONACCI[-1] < 1 << 62:
    FIBONACCI.append(FIBONACCI[-1] + FIBONACCI[-2])
STRIDES = [2016, *FIBONACCI, *(1 << bits for bits in range(80)), *(10**n for n in range(19))]
SHAPES = {
    "int": int,
    "negative": operator.neg,
    "float": float,
    "fraction": lambda n: n / 1024,
    "tuple": lambda n: (n, -n),
    "text": str,
}


def probes_a_lookup(keys):
    combiner, grouper = native.Combiner(None, operator.add), native.Grouper(1)
    combiner.fill(zip(keys * 2, [1] * 2 * len(keys), strict=True))
    grouper.fill(zip(keys * 2, [(0, 1)] * 2 * len(keys), strict=True))
    assert list(combiner.pairs()) == [(key, 2) for key in keys]
    refilled = native.Grouper(1)
    refilled.refill(list(grouper.rows()) * 2, b"")
    assert list(refilled.rows()) == [(key, ([1] * 4,)) for key in keys]
    return max(combiner.probes, grouper.probes, refilled.probes) / max(2 * len(keys), 1024)


@pytest.mark.parametrize("shape", SHAPES)
def test_keys_of_any_stride_take_few_probes(shape):
    for stride in [1, 2016, 46_368, 832_040, 1 << 32, 1 << 50]:
        assert probes_a_lookup([SHAPES[shape](i * stride) for i in range(COUNT)]) < 4, stride


@pytest.mark.slow(in_ci=True)
def test_ints_of_many_strides_take_few_probes():
    for stride in STRIDES[::5]:
        assert probes_a_lookup([i * stride for i in range(COUNT)]) < 4, stride


@pytest.mark.slow
def test_keys_of_every_small_stride_and_of_random_ones_take_few_probes():
    draw = random.Random(1).getrandbits
    for stride in [*STRIDES, *range(1, 3000), *(draw(12 + i % 50) + 1 for i in range(1000))]:
        assert probes_a_lookup(list(range(0, COUNT * stride, stride))) < 4, stride


def test_keys_that_pile_up_late_take_few_probes():
    assert probes_a_lookup([*range(-50_000, 0), *range(0, COUNT * 832_040, 832_040)]) < 4


def test_consecutive_ints_hardly_collide():
    assert probes_a_lookup(list(range(COUNT))) < 0.2


@pytest.mark.parametrize("loops", [native, portable], ids=["native", "portable"])
@pytest.mark.parametrize("stride", [1, 2016, 46_368, 832_040, 1 << 32, 1 << 48])
def test_keys_are_spread_evenly_and_a_bucket_spreads_again(loops, stride):
    pairs = [(i * stride, None) for i in range(COUNT)]
    for salt in range(2):
        buckets = [row[1] for row in loops.hash_partition(pairs, 0, None, salt, 8)]
        assert max(map(len, buckets)) < 1.4 * len(pairs) / 8
        pairs = buckets[0]
        assert probes_a_lookup([key for key, _ in pairs]) < 4
