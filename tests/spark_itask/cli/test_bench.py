import sys

import pytest

from spark_itask.cli.main import main
from tests.spark_itask.cli.command import refusal, spark_itask


def test_the_list_has_benchmarks_and_not_their_parts(capsys):
    assert main(["bench"]) == 0
    names = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert {"shuffle", "itask", "tpch", "applications"} <= names
    assert not {"harness", "web_graph"} & names


def test_options_go_to_the_benchmark():
    assert "--only {Q1,Q3,Q6,Q10}" in spark_itask("bench", "tpch", "--help").stdout


def test_bad_input_gets_one_line(tmp_path):
    assert "There are: applications," in refusal(spark_itask("bench", "tcph"))
    missing = spark_itask("bench", "itask_paper", "--edges", tmp_path / "graph.txt")
    assert "graph.txt does not exist" in refusal(missing)


@pytest.mark.parametrize(
    ("module", "command"),
    [("pyspark", ["doctor"]), ("duckdb", ["bench", "tpch", "--scale", "0.001"])],
)
def test_a_missing_dependency_gets_one_line(tmp_path, module, command):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    line = refusal(spark_itask(*command, PYTHONPATH=str(tmp_path)))
    assert line.endswith(f"Run: {sys.executable} -m pip install {module}")
