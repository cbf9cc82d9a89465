"""UDFs and applyInPandas: under a cap on each worker's memory, and with memory to spare.

Times are of an application's first run of the job, and of its second. A ratio is the plugin's time
over stock's.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import functions as F

import spark_itask
from benchmarks import answers, cheap_udfs, embedding, group_cases, harness, queries
from benchmarks.queries import SYSTEM_POOL, Row, Side, compared, digest, outcome, session
from spark_itask import interruptible
from spark_itask.application import OPERATORS
from spark_itask.cli.requirements import require

CAP = {"spark.executor.pyspark.memory": "1g"}
MODEL_CAP = {"spark.executor.pyspark.memory": "1500m"}
SCORE_SIZES = (50, 100, 250, 500, 1000, 2000, 5000)
MODEL_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


def score(x: pd.Series) -> pd.Series:
    """The README's UDF."""
    return pd.Series(np.outer(x, np.linspace(0, 1, 8000)).sum(axis=1))


def in_series(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
    return map(score, batches)


def in_frames(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    return (score(frame.x).to_frame("x") for frame in batches)


def lengths(group: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({"id": group.id, "length": group.text.str.len()})


def totals(group: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({"id": [group.id.sum()], "length": [group.text.str.len().sum()]})


def mapped(function: Any, tasks: int, scale: float, spark: Any) -> Any:
    numbers = spark.range(int(30_000 * tasks * scale), numPartitions=tasks)
    numbers = numbers.select(F.col("id").cast("double").alias("x"))
    if function.__name__ == "in_frames":
        return numbers.mapInPandas(function, "x double")
    udf = F.pandas_udf(function, "double")  # type: ignore[call-overload]
    return numbers.select(udf("x").alias("x"))


def scoring(function: Any, tasks: int, scale: float) -> harness.Job:
    return partial(digest, partial(mapped, function, tasks, scale))


def stock_scoring(tasks: int, scale: float) -> tuple[Side, Row]:
    """Stock with its best pool and batch size, and what is to be said of it."""
    job, sample = scoring(score, tasks, scale), scoring(score, 2, 2 * scale)
    untuned, pools = outcome(job, CAP), {"default": CAP, "system": {**CAP, **SYSTEM_POOL}}
    side_at = partial(queries.at_batch_size, sample)
    _, pool, size = min(
        (seconds, pool, size)
        for pool, conf in pools.items()
        for size, seconds in queries.seconds_by_size(side_at, conf, SCORE_SIZES).items()
    )
    said = {"tuned_stock": f"{size} a batch, {pool} pool", "untuned_stock": untuned}
    return (job, {**pools[pool], queries.BATCH: str(size)}), harness.noted(said)


def unchanged(scale: float, repeats: int) -> list[Row]:
    stock, said = stock_scoring(8, scale)
    sides = {"stock": stock, "score, eight tasks": (scoring(score, 8, scale), {**CAP, **OPERATORS})}
    return [{**row, **said} for row in compared(sides, repeats, queries.requeues)]


def decorated(scale: float, repeats: int) -> list[Row]:
    stock, said = stock_scoring(2, scale)
    sides = {"stock": stock}
    forms = {"scalar": score, "iterator": in_series, "mapInPandas": in_frames}
    for form, function in forms.items():
        sides[f"decorated {form}"] = scoring(interruptible(function), 2, scale), CAP
        replaying = interruptible(function, replay=True)
        sides[f"decorated {form}, replay"] = scoring(replaying, 2, scale), CAP
    return [{**row, **said} for row in compared(sides, repeats)]


def embedding_at(form: Any, folder: Path, table: Path, size: int) -> Side:
    """predict_batch_udf has a batch size of its own, which spares it small Arrow batches."""
    if form is embedding.predict_batch:
        return partial(embedding.job, partial(form, batch_size=size), folder, table), {}
    return queries.at_batch_size(partial(embedding.job, form, folder, table), size)


def model(scale: float, repeats: int) -> list[Row]:
    """Stock gets Arrow's system pool, and the batch size that is best on a sample of the texts."""
    for module in ("huggingface_hub", "onnxruntime", "tokenizers"):
        require(module)
    rows, folder, pool = [], embedding.download(), {**MODEL_CAP, **SYSTEM_POOL}
    with TemporaryDirectory() as directory:
        count = max(int(1000 * scale), 2)
        table = embedding.write_table(Path(directory, "texts"), count)
        sample = embedding.write_table(Path(directory, "sample"), min(count, 128))
        for name, form in embedding.FORMS.items():
            job = partial(embedding.job, form, folder, table)
            untuned, side_at = outcome(job, MODEL_CAP), partial(embedding_at, form, folder)
            seconds = queries.seconds_by_size(partial(side_at, sample), pool, MODEL_SIZES)
            size = min(seconds, key=seconds.__getitem__)
            said = {"tuned_stock": f"{size} a batch, system pool", "untuned_stock": untuned}
            harness.noted(said)
            tuned, conf = side_at(table, size)
            sides: dict[str, Side] = {"stock": (tuned, {**pool, **conf})}
            sides[f"model, {name}"] = job, {**MODEL_CAP, **OPERATORS}
            (row,) = compared(sides, repeats, queries.requeues, runs=["first"])
            rows.append({**row, **said})
    return rows


def huge_group(scale: float, repeats: int) -> list[Row]:
    """Four times the cap, in rows of 1 KB. Spark's own SQL gives the right answers."""

    def group(spark: Any) -> Any:
        numbers = spark.range(int(scale * (4 << 20)), numPartitions=2)
        return numbers.selectExpr(
            "id div 1e10BD as k", "id", "concat(repeat('x', 1020), id) as text"
        )

    def applied(function: Any, spark: Any) -> Any:
        return group(spark).groupBy("k").applyInPandas(function, "id long, length long")

    length = "cast(length(text) as long)"
    contracts = {
        "by slices": (interruptible(lengths), ("id", length)),
        "combine=": (
            interruptible(totals, combine=pd.DataFrame.add),
            ("sum(id)", f"sum({length})"),
        ),
    }
    rows, stock = [], outcome(partial(digest, partial(applied, totals)), CAP)
    for name, (function, columns) in contracts.items():
        with session(CAP) as spark:
            timing = harness.timed(partial(digest, partial(applied, function), spark), 1)
            in_sql = group(spark).selectExpr(*columns).toDF("id", "length")
            if timing.result != answers.digest(in_sql):
                raise AssertionError(f"{name} does not give what SQL does")
            peak = spark_itask.stats(spark).peak_memory >> 20
        row = {"case": f"one group, {name}", "first_s": timing.seconds, "untuned_stock": stock}
        rows.append(harness.noted({**row, "peak_mb": peak}))
    return rows


def grouped(cases: Mapping[str, group_cases.Case], scale: float, repeats: int) -> list[Row]:
    rows = []
    for name, case in cases.items():
        job, conf = partial(digest, partial(group_cases.query, case, scale)), group_cases.CONF
        (row,) = compared({"stock": (job, conf), name: (job, {**conf, **OPERATORS})}, repeats)
        rows.append({**row, **harness.noted({"floor_s": group_cases.floor(case, scale)})})
    return rows


CASES: dict[str, Callable[[float, int], list[Row]]] = {
    "model": model,
    "score": unchanged,
    "cheap": cheap_udfs.run,
    "decorated": decorated,
    "huge-group": huge_group,
    "small-groups": partial(grouped, group_cases.SMALL),
    "other-small-groups": partial(grouped, group_cases.OTHER_SMALL),
    "large-groups": partial(grouped, group_cases.LARGE),
}


def run(scale: float, only: Collection[str], repeats: int) -> list[Row]:
    return [row for name in only for row in CASES[name](scale, repeats)]


if __name__ == "__main__":
    harness.main(run, CASES)
