"""repartition's frames hold stock's records, however they are encoded."""

import io
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.serializers import BatchedSerializer, CPickleSerializer

from spark_itask.application import OPERATORS, ZC, application
from spark_itask.spark.repartitioning import MAX_PART, FrameSerializer

OURS, STOCK = FrameSerializer(CPickleSerializer(), 10), BatchedSerializer(CPickleSerializer(), 10)


def written(serializer, records):
    serializer.dump_stream(iter(records), stream := io.BytesIO())
    return stream.getvalue()


def frames(data):
    return list(STOCK._load_stream_without_unbatching(io.BytesIO(data)))


@settings(max_examples=20)
@given(st.lists(st.sampled_from([0, 0, 0, 1000, MAX_PART // 3, MAX_PART + 1]), max_size=23))
def test_each_side_reads_what_the_other_writes(sizes):
    records = [(at, bytes([at]) * size) for at, size in enumerate(sizes)]
    ours, stock = written(OURS, records), written(STOCK, records)
    assert frames(ours) == frames(stock)
    assert list(OURS.load_stream(io.BytesIO(ours + stock))) == records * 2


def test_a_value_that_a_frames_records_share_is_sent_once():
    shared = bytes(2 * MAX_PART)
    data = written(OURS, [(at, shared) for at in range(10)])
    assert len(data) < 3 * MAX_PART
    assert len({id(value) for _, value in OURS.load_stream(io.BytesIO(data))}) == 1


def test_a_large_record_that_cannot_be_pickled_raises_what_stock_raises():
    with pytest.raises(pickle.PicklingError, match="Could not serialize object: TypeError"):
        written(OURS, [bytes(MAX_PART), (at for at in ())])


def outcomes(sc, directory):
    def placed(rdd):
        return rdd.map(lambda record: repr(record)[:30]).glom().collect()

    pairs = sc.parallelize([(i, i) for i in range(3000)], 2)
    wide = pairs.mapValues(lambda v: "x" * 40_000)
    large = sc.range(25, numSlices=2).map(lambda i: (i, bytes([i]) * (1 << 20))).repartition(2)
    large.saveAsPickleFile(directory)
    keyed = pairs.partitionBy(3)
    return {
        "zip": placed(pairs.repartition(2).zip(wide.repartition(2))),
        "twice": placed(pairs.filter(lambda pair: pair[0] % 7).repartition(2).repartition(3)),
        "union": placed(sc.parallelize(range(20), 2).union(large).repartition(3)),
        "saved": sc.pickleFile(directory).saveAsSequenceFile(directory + "-sequence"),
        "zipped by the JVM": placed(sc.union([keyed, keyed]).join(keyed)),
    }


@pytest.mark.spark
@pytest.mark.smoke
def test_placement_is_stocks(tmp_path):
    with application() as sc:
        wanted = outcomes(sc, str(tmp_path / "stock"))
    assert len(wanted["zipped by the JVM"]) == 3
    with application({**OPERATORS, **ZC}) as sc:
        assert isinstance(sc.range(1).repartition(2)._jrdd_deserializer, FrameSerializer)
        assert outcomes(sc, str(tmp_path / "ours")) == wanted
