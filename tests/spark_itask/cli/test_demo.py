import gzip
import re

import pytest

from spark_itask.cli import demo
from spark_itask.cli.jvm import Outcome
from tests.spark_itask.cli.command import refusal, spark_itask


@pytest.mark.spark
def test_on_a_users_text(tmp_path):
    text = "\ufeffto be or\r\n\r\nnot to be\r\n" * 500
    (tmp_path / "a [1], b.txt.gz").write_bytes(gzip.compress(text.encode()))
    done = spark_itask("demo", tmp_path / "a [1], b.txt.gz")
    assert done.returncode == 0, done
    assert len(re.findall(r" s +[\d.]+x +yes$", done.stdout, re.MULTILINE)) == 3
    assert "3,000 words fit under the cap" in done.stdout
    assert re.search(r"[1-9][\d,]* records went through the exchange space", done.stdout)


@pytest.mark.slow
@pytest.mark.spark
def test_stock_fails_at_the_cap_and_the_plugin_finishes():
    done = spark_itask("demo")
    assert done.returncode == 0, done
    assert re.search(r"160 MB cap +fails +[\d.]+ s +- +yes", done.stdout)
    assert re.search(r"[1-9]\d* interrupts", done.stdout)


def test_staging_numbers_the_lines_and_stops_at_the_limit(tmp_path):
    (tmp_path / "text").write_text("a b\n\n" + "c " * 1500)
    assert demo.stage([tmp_path / "text"], tmp_path / "out", 1005) == 1005
    assert (tmp_path / "out").read_text() == f"0 a b\n1{' c' * 1000}\n2 c c c\n"
    assert demo.stage([tmp_path / "text"], tmp_path / "out", 9999) == 1502


@pytest.mark.parametrize("ours", [Outcome(1, "other"), Outcome(1, failure="MemoryError")])
def test_a_difference_is_not_called_equal(ours):
    rows, right = demo.tabulate({"word count": Outcome(2, "counts")}, {"word count": ours})
    assert (rows[1][-1], right) == ("NO", False)


def test_bad_input_gets_one_line(tmp_path):
    assert "nowhere does not exist" in refusal(spark_itask("demo", tmp_path / "nowhere"))
    assert "holds no words" in refusal(spark_itask("demo", tmp_path))


def test_missing_java_gets_one_line(tmp_path):
    without = spark_itask("demo", "--words", 10, PATH=str(tmp_path), JAVA_HOME="")
    assert "Spark needs Java 17" in refusal(without)
    assert "has no bin/java" in refusal(spark_itask("demo", "--words", 10, JAVA_HOME=str(tmp_path)))
