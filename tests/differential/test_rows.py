"""Values, their classes and errors at every crossing between the JVM and Python, against stock.

The process's time zone differs from the session's. Each side runs all its seeds in one application.
"""

import datetime
import random
import re
from functools import partial

import pytest
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

import zc_serializer
from _spark_plugin.host import features
from _spark_plugin.host.rows import dataframes, row_types
from spark_itask.application import OPERATORS, ZC, application
from tests.zc_serializer.rows.drawing import draw_schema, draw_value, exact, leaves, zone

pytestmark = [pytest.mark.spark, pytest.mark.filterwarnings("ignore")]
ZONE = "America/Los_Angeles"
CONF = {
    "spark.sql.session.timeZone": "Asia/Kathmandu",
    "spark.executorEnv.TZ": ZONE,
    "spark.sql.execution.arrow.maxRecordsPerBatch": "7",
    "spark.log.level": "OFF",
}
# The last result of mktime settles an hour that comes twice, so each side's rows start with this.
SETTLING = datetime.datetime(2000, 1, 1)
INVALID = ["ff", "c3", "eda080", "eda041", "e080", "f09f", "f4908080", "41e282"]


def outcome(action):
    """Of an error, the last line that Python wrote, or else the first that the JVM wrote."""
    try:
        return exact(action())
    except Exception as error:
        lines = re.findall(r"^[\w.]*(?:Error|Invalid)\b.*", str(error), re.MULTILINE)
        text = lines[-1] if lines else str(error).partition("\n")[0]
        return (
            "raised",
            type(error).__name__,
            re.sub(r"0x\w+|o\d+\.\w+|(stage|TID) [\d.]+", "", text),
        )


def crossings(spark, seed):
    rng = random.Random(seed)
    schema = draw_schema(rng, leaves(), 5, duplicates=seed % 3 == 2)
    schema = T.StructType([T.StructField("at", T.TimestampType()), *schema])
    rows = [draw_value(rng, schema, False) for _ in range(25)]
    rows[0] = (SETTLING, *(draw_value(rng, field.dataType, field.nullable) for field in schema[1:]))
    wrong = rows[:1] + [draw_value(rng, schema, False, 0.05) for _ in range(3)]
    if features.version() >= "4.1":
        spark.conf.set("spark.sql.execution.pyspark.binaryAsBytes", str(seed % 2 == 0))
    made = spark.createDataFrame(spark.sparkContext.parallelize(rows, 1), schema).cache()
    named = made.toDF(*(f"n{i}" for i in range(len(schema))))

    def giving(values, kind, **options):
        """One column in, and the drawn values out."""
        udf = F.udf(lambda n: values[n], kind, **options)
        return spark.range(len(values), numPartitions=1).select(udf("id")).collect()

    def seeing(**options):
        see = F.udf(lambda *a, **k: repr(exact([a, k])), "string", **options)
        same = F.udf(lambda value: value, named.schema[1].dataType, **options)
        return named.select(
            see(*named.columns), see(F.struct("n0", "n2")), see(same("n1"))
        ).collect()

    def inferred():
        frame = spark.createDataFrame(made.collect())
        return frame.schema.json(), frame.collect()

    def table(**options):
        class Rows:
            def eval(self, n, at):
                yield from rows[n * 5 : n * 5 + 5]

        spark.udtf.register("drawn", F.udtf(Rows, returnType=schema, **options))
        query = "SELECT d.* FROM range(0, 6, 1, 1), LATERAL drawn(id, timestamp_seconds(id)) d"
        return spark.sql(query).collect()

    yield "collect", made.collect
    yield "take", partial(made.take, 3)
    yield "toLocalIterator", lambda: list(made.toLocalIterator())
    yield "rdd", lambda: made.rdd.map(exact).collect()
    yield "list", lambda: spark.createDataFrame(rows, schema).coalesce(1).collect()
    yield "inferred", inferred
    yield "toDF", lambda: made.rdd.toDF(named.columns).collect()
    yield "wrong list", lambda: spark.createDataFrame(wrong, schema).coalesce(1).collect()
    yield (
        "wrong rdd",
        lambda: spark.createDataFrame(
            spark.sparkContext.parallelize(wrong, 1), schema, verifySchema=seed % 2
        ).collect(),
    )
    for arrow in False, True:
        yield f"udf, {arrow}", partial(seeing, useArrow=arrow)
        yield f"results, {arrow}", partial(giving, rows, schema, useArrow=arrow)
        yield f"udtf, {arrow}", partial(table, useArrow=arrow)
        kind = rng.choice(schema.fields[1:]).dataType
        odd = [draw_value(rng, kind, True, 0.3) for _ in range(4)]
        yield f"wrong results, {arrow}", partial(giving, odd, kind, useArrow=arrow)
    made.unpersist()


def made_by_the_jvm(spark):
    texts = ", ".join(f"string(x'{digits}')" for digits in INVALID)
    odd = ["NULL", f"array({texts})", "0.0000001BD", "decimal(0)", "-128Y", "float('nan')"]
    odd += [
        "map(struct(1, 'a'), array(struct(DATE '0001-01-01')))",
        "-2147483649",
        "1L + 1L * 128 * 4294967296",
    ]
    frame = spark.range(1, numPartitions=1).selectExpr(*odd)
    yield "odd", frame.collect
    yield "no columns", frame.select().collect
    yield "no rows", frame.limit(0).collect
    yield "months", spark.sql("SELECT INTERVAL 1 YEAR").collect
    yield "year 10000", spark.sql("SELECT date_add(DATE '9999-12-31', 1)").collect
    yield "failing", spark.range(3).selectExpr("raise_error('no')").collect
    if features.version() >= "4.2":
        yield "geometry", spark.sql(f"SELECT st_geomfromwkb(x'0101{'0' * 38}')").collect
    for arrow in False, True:
        see = F.udf(lambda *values: ascii(values), "string", useArrow=arrow)
        yield f"invalid, {arrow}", frame.select(see(F.expr("string(x'eda080')"))).collect
        yield f"no arguments, {arrow}", frame.select(see()).collect
        stop = F.udf(lambda: next(iter(())), "long", useArrow=arrow)
        yield f"StopIteration, {arrow}", frame.select(stop()).collect


def side(conf, seeds):
    row_types.ROWS.undo()
    with zone(ZONE), application({**CONF, **conf}, "local[1]") as sc, SparkSession(sc) as spark:
        found, counted = {}, {}
        for seed in [None, *seeds]:
            for name, action in made_by_the_jvm(spark) if seed is None else crossings(spark, seed):
                before = zc_serializer.stats(sc).converted_rows
                found[seed, name] = outcome(action)
                counted[seed, name] = zc_serializer.stats(sc).converted_rows - before
        return found, counted


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("seeds", "conf"),
    [
        pytest.param([0, 5], ZC, marks=pytest.mark.smoke, id="quick"),
        pytest.param(range(6, 22), ZC, marks=pytest.mark.slow, id="long"),
        pytest.param(
            range(22, 26),
            {**ZC, **OPERATORS, "spark.itask.forceInterrupts": "true"},
            marks=pytest.mark.slow,
            id="sliced",
        ),
    ],
)
def test_every_crossing(seeds, conf):
    (stock, none), (ours, counted) = side({}, seeds), side(conf, seeds)
    if "spark.itask.forceInterrupts" in conf:
        # pyarrow's words for a column of mixed classes depend on which values share a batch.
        for found in stock, ours:
            for seed in seeds:
                if found[case := (seed, "wrong results, True")][0] == "raised":
                    found[case] = found[case][:2]
    assert {case: (ours[case], stock[case]) for case in stock if ours[case] != stock[case]} == {}
    assert dataframes.JVM_PICKLER.is_on and not any(none.values())
    for (seed, name), rows in counted.items():
        # Beyond those of the last collect.
        if seed is not None and ours[seed, name][0] != "raised" and "wrong" not in name:
            alone = name in ("collect", "take", "toLocalIterator", "rdd")
            through_pandas = "True" in name and features.version() < "4.1"
            assert rows > (0 if alone or through_pandas else 25), (seed, name)
    assert sum(found[0] == "raised" for found in stock.values()) < len(stock) / 2
