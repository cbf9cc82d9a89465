"""What the notebooks share: their set-up, and the look of their plots and tables."""

import os
import platform
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from spark_itask.cli import jvm
from spark_itask.cli.requirements import require, require_spark

plt = require("matplotlib.pyplot")
pandas = require("pandas")
GREY, BLUE, ORANGE, RED = "#8c8c8c", "#1f6fb4", "#e08a00", "#c62828"


def start() -> None:
    """Makes benchmarks/ importable, starts Spark's JVM, and says what the figures come from."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    os.environ["PYSPARK_PYTHON"] = sys.executable
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "figure.dpi": 90})
    pandas.options.display.float_format = "{:,.2f}".format
    require_spark()
    jvm.start()
    print(
        f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB, "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}, "
        f"PySpark {require('pyspark').__version__}"
    )


def bars(panels: Mapping[str, Any], stacked: bool = False) -> None:
    """One panel for each titled frame, with a group of bars for each of its rows."""
    first = next(iter(panels.values()))
    height = 1.2 + 0.22 * len(first) * (1 if stacked else len(first.columns))
    _, axes = plt.subplots(
        1, len(panels), figsize=(10, height), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (title, frame) in zip(axes[0], panels.items(), strict=True):
        colours = [GREY, BLUE, ORANGE, RED, "#2e7d32", "#6a4c93"]
        frame.plot.barh(ax=panel, stacked=stacked, color=colours, width=0.8, legend=False)
        panel.set(title=title, ylabel="", ylim=(len(frame) - 0.5, -0.5))
    axes[0, -1].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()


def beside(figures: Mapping[str, tuple[str, str]]) -> Any:
    """A table of the paper's figures and ours."""
    return pandas.DataFrame.from_dict(figures, orient="index", columns=["the paper", "here"])


def memory_over_time(timelines: Mapping[str, Any]) -> None:
    _, axes = plt.subplots(
        1, len(timelines), figsize=(12, 2.8), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (title, timeline) in zip(axes[0], timelines.items(), strict=True):
        panel.set(title=title, xlabel="seconds")
        if timeline:
            samples = pandas.DataFrame(timeline)
            samples["time"] -= samples["time"].min()
            samples[["memory", "limit"]] /= 2**20
            cuts = samples[samples["interrupted"]]
            panel.plot("time", "memory", data=samples, color=BLUE, linewidth=1)
            panel.plot("time", "limit", "--", data=samples, color=RED)
            panel.plot(cuts["time"], cuts["memory"], ".", color=ORANGE, label="interrupt")
    axes[0, 0].set(ylabel="MB of address space", ylim=(0, None))
    axes[0, -1].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()
