"""TPC-H tables, from the generator in the tpchgen-cli package."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Generator
from pathlib import Path

from spark_itask.cli.requirements import missing

# The columns of the tables that the queries read, as the specification orders them.
COLUMNS = {
    "customer": "c_custkey BIGINT, c_name TEXT, c_address TEXT, c_nationkey BIGINT, c_phone TEXT, "
    "c_acctbal DECIMAL(15,2), c_mktsegment TEXT, c_comment TEXT",
    "lineitem": "l_orderkey BIGINT, l_partkey BIGINT, l_suppkey BIGINT, l_linenumber BIGINT, "
    "l_quantity DECIMAL(15,2), l_extendedprice DECIMAL(15,2), l_discount DECIMAL(15,2), "
    "l_tax DECIMAL(15,2), l_returnflag TEXT, l_linestatus TEXT, l_shipdate DATE, "
    "l_commitdate DATE, l_receiptdate DATE, l_shipinstruct TEXT, l_shipmode TEXT, l_comment TEXT",
    "nation": "n_nationkey BIGINT, n_name TEXT, n_regionkey BIGINT, n_comment TEXT",
    "orders": "o_orderkey BIGINT, o_custkey BIGINT, o_orderstatus TEXT, "
    "o_totalprice DECIMAL(15,2), o_orderdate DATE, o_orderpriority TEXT, o_clerk TEXT, "
    "o_shippriority BIGINT, o_comment TEXT",
}


def _command(scale_factor: float, *options: str) -> list[str]:
    # Beside this Python first: a notebook's environment is seldom on PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if not (program := shutil.which("tpchgen-cli", path=path)):
        raise missing("tpchgen-cli")
    return [program, "--scale-factor", f"{scale_factor:f}", *options]


def write(scale_factor: float, directory: Path) -> None:
    """One file a table, NAME.tbl. Scale factor 1 is about a gigabyte."""
    options = ["--tables", ",".join(COLUMNS), "--output-dir", str(directory)]
    subprocess.run(_command(scale_factor, *options), check=True, capture_output=True)


def stream(table: str, scale_factor: float) -> Generator[list[str], None, None]:
    """The rows in the order of their keys, generated only as far as they are read."""
    command = _command(scale_factor, "--tables", table, "--stdout", "--num-threads", "1")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as generator:
        try:
            yield from (line.split("|") for line in generator.stdout or ())
            if generator.wait():
                raise subprocess.CalledProcessError(generator.returncode, command)
        finally:
            generator.kill()
