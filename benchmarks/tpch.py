"""TPC-H Q1, Q3, Q6 and Q10 as RDD programs on local[2], checked against DuckDB.

--scale is TPC-H's scale factor. `scan_s` is stock's time to read and split a query's tables.
"""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

import spark_itask
import zc_serializer
from benchmarks import answers, harness, tpch_data
from benchmarks.harness import application
from benchmarks.tpch_queries import QUERIES
from spark_itask.application import OPERATORS, ZC
from spark_itask.cli.requirements import require


def duckdb_answers(directory: Path, names: Iterable[str]) -> dict[str, list[Any]]:
    with require("duckdb").connect() as database:
        for table, columns in tpch_data.COLUMNS.items():
            database.execute(f"CREATE TABLE {table} ({columns}, after_the_last_bar TEXT)")
            load = f"INSERT INTO {table} FROM read_csv(?, sep='|', header=false, all_varchar=true)"
            database.execute(load, [str(directory / f"{table}.tbl")])
        return {name: database.execute(QUERIES[name].sql).fetchall() for name in names}


def table(sc: Any, directory: Path, name: str) -> Any:
    return sc.textFile(str(directory / f"{name}.tbl")).map(lambda line: line.split("|"))


def run(
    scale: float = 1.0, only: Iterable[str] = QUERIES, repeats: int = 3
) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {name: {"query": name} for name in only}
    with tempfile.TemporaryDirectory(prefix="tpch-") as place:
        tpch_data.write(scale, Path(place))
        expected = duckdb_answers(Path(place), rows)
        for side, conf in (("stock", {}), ("plugin", {**ZC, **OPERATORS})):
            with application(conf) as sc:
                read = partial(table, sc, Path(place))
                read("orders").map(lambda row: (row[2], 1)).reduceByKey(max).count()  # warms up
                if side == "stock":
                    needed = {name for query in rows for name in QUERIES[query].tables}
                    scans = {
                        name: harness.timed(read(name).count, repeats).seconds for name in needed
                    }
                for name, row in tqdm(rows.items(), side, unit="query"):
                    query, before = QUERIES[name], zc_serializer.stats(sc).exchange_records
                    timing = harness.timed(partial(query.program, read), repeats)
                    row[f"{side}_s"] = timing.seconds
                    answers.check(timing.result, expected[name], f"{name} on {side}")
                    if side == "plugin":
                        shuffled = zc_serializer.stats(sc).exchange_records - before
                        row["speedup"] = row["stock_s"] / row["plugin_s"]
                        row["scan_s"] = sum(scans[name] for name in query.tables)
                        row["exchange_records"] = shuffled // repeats
                assert side == "stock" or spark_itask.stats(sc).tasks, "the operators did not run"
    return list(rows.values())


if __name__ == "__main__":
    harness.main(run, QUERIES)
