"""`spark-itask demo`: stock PySpark and the plugin, side by side on real text."""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from tqdm import tqdm

import spark_itask
import zc_serializer
from _spark_plugin.settings import format_bytes
from spark_itask.application import OPERATORS, ZC, application
from spark_itask.cli import demo_jobs, jvm, text_files
from spark_itask.cli.jvm import Outcome
from spark_itask.cli.requirements import Refusal, require_spark
from spark_itask.reporting.text import columns
from zc_serializer.image import extension

WORDS = 5_000_000
CAP = {"spark.executor.pyspark.memory": "160m"}
# Spelled out, because the plugin may be on in spark-defaults.conf.
_STOCK = {"spark.python.serializer": "", "spark.itask.operators": "false"}
_PLUGIN = {**ZC, **OPERATORS}
_JOBS = {"word count": demo_jobs.word_count, "inverted index": demo_jobs.inverted_index}
_CAPPED = "index in one task, 160 MB cap"
_LONGEST_LINE = 1000  # words; some corpora are a single line
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def run(path: Path | None, most_words: int) -> int:
    sources = cycle(_standard_library()) if path is None else text_files.files(path)
    name = path or "Python's standard library, read over and over"
    with tempfile.TemporaryDirectory(prefix="spark-itask-") as directory:
        corpus = Path(directory, "corpus.txt")
        words = stage(sources, corpus, most_words)
        if not words:
            raise Refusal(f"{name} holds no words. Give a text file, or a directory of them.")
        require_spark()
        first = "the first " if path and words == most_words else ""
        print(f"Text: {first}{words:,} words of {name}. Spark runs on local[2].", flush=True)
        if extension.MISSING:
            print(extension.MISSING)
        os.environ["PYSPARK_PYTHON"] = sys.executable
        jvm.start()
        return _compare(corpus, words)


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    sources = [*root.glob("*.py"), *root.glob("*/*.py")]
    return sorted(file for file in sources if file.parent.name not in _NOT_THE_LIBRARY)


def stage(sources: Iterable[Path], corpus: Path, most_words: int) -> int:
    """Writes the words as numbered lines, which both sides read. Returns how many words."""
    left = most_words
    with corpus.open("w", encoding="utf-8") as out:
        for number, words in enumerate(_short_lines(sources)):
            out.write(f"{number} {' '.join(words[:left])}\n")
            if (left := left - len(words)) <= 0:
                return most_words
    return most_words - left


def _short_lines(sources: Iterable[Path]) -> Iterator[list[str]]:
    for file in sources:
        for _, line in text_files.lines(file):
            words = line.split()
            for at in range(0, len(words), _LONGEST_LINE):
                yield words[at : at + _LONGEST_LINE]


def _compare(corpus: Path, words: int) -> int:
    outcomes: dict[str, dict[str, Outcome]] = {"stock": {}, "plugin": {}}
    shape = "{desc:40}{bar:20} {n}/{total} jobs, {elapsed}"
    with tqdm(total=2 * len(_JOBS) + 2, bar_format=shape, leave=False, disable=None) as bar:

        def step(sc: Any, side: str, name: str, job: Any, patience: float = 600) -> None:
            bar.set_description_str(f"{side}: {name}")
            demo_jobs.word_count(sc.parallelize(["0 starts", "1 workers"], 2))
            outcomes[side][name] = jvm.attempt(
                sc, partial(job, sc.textFile(str(corpus), 2)), patience
            )
            bar.update()

        for side, conf in (("stock", _STOCK), ("plugin", _PLUGIN)):
            with application(conf) as sc:
                for name, job in _JOBS.items():
                    step(sc, side, name, job)
                shuffled = zc_serializer.stats(sc)
            with application({**conf, **CAP}) as sc:
                job = partial(demo_jobs.index_in_memory, decorated=side == "plugin")
                limit = 10 + 3 * outcomes[side]["inverted index"].seconds
                step(sc, side, _CAPPED, job, limit if side == "stock" else 600)
                pressed = spark_itask.stats(sc).functions.get("index_partition")

    rows, right = tabulate(outcomes["stock"], outcomes["plugin"])
    print(f"\n{columns(rows)}\n")
    for side, jobs in outcomes.items():
        for name, outcome in jobs.items():
            if outcome.failure:
                print(f"{side.capitalize()} failed ({name}): {outcome.failure}")
    if not outcomes["stock"][_CAPPED].failure:
        print(f"{words:,} words fit under the cap. Stock runs out at about two million.")
    print(
        f"The first two jobs are the same code on both sides, with two settings added:\n"
        f"  {' '.join(f'--conf {name}={value}' for name, value in _PLUGIN.items())}\n"
        f"  {shuffled.exchange_records:,} records went through the exchange space, "
        f"and {shuffled.inline_records:,} inline."
    )
    if pressed:
        print(
            f"The third adds one line to its function, @interruptible(merge=operator.iadd):\n"
            f"  {pressed.interrupts:,} interrupts, {format_bytes(pressed.bytes_spilled)} spilled, "
            f"{format_bytes(pressed.peak_memory)} resident at most."
        )
    return 0 if right else 1


def tabulate(stock: dict[str, Outcome], plugin: dict[str, Outcome]) -> tuple[list[list[str]], bool]:
    """The table, and whether the plugin gave stock's result every time."""
    rows = [["job", "stock", "plugin", "speed-up", "equal results"]]
    for name, ours in plugin.items():
        theirs = stock[name]
        # The capped job builds the same index, so stock's uncapped one is its oracle.
        oracle = stock["inverted index"] if name == _CAPPED else theirs
        equal = not (ours.failure or oracle.failure) and ours.result == oracle.result
        times = ["fails" if side.failure else f"{side.seconds:.1f} s" for side in (theirs, ours)]
        speedup = "-" if "fails" in times else f"{theirs.seconds / ours.seconds:.1f}x"
        rows.append([name, *times, speedup, "yes" if equal else "NO"])
    return rows, all(row[-1] == "yes" for row in rows[1:])
