"""What a model of 240 MB costs each worker, in a broadcast and in a closure.

`stock_mb` and `plugin_mb` are the most that a worker's own memory has grown by, once its task has
read the whole model. Mapped pages that it has not written to are not its own. The cases with torch
are left out where that is not installed.
"""

import importlib.util
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import status_mb
from spark_itask.application import ZC

MB = 1 << 20
WIDTH = 1024  # a layer has 4 MB


def array(scale: float) -> tuple[Any, Callable[[Any], Any]]:
    """The model, and what a task does with it."""
    return np.arange(int(240 * MB * scale) // 8), lambda values: int(values.sum())


def network(scale: float) -> tuple[Any, Callable[[Any], Any]]:
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    layers = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(max(round(60 * scale), 1)))

    def predict(model: Any) -> Any:
        with torch.no_grad():
            return model(torch.ones(WIDTH)).tolist()

    return torch.nn.Sequential(*layers), predict


CASES = {
    "an array in a closure": (array, False),
    "a torch model in a broadcast": (network, True),
    "a torch model in a closure": (network, False),
}


def in_each_worker(sc: Any, function: Callable[[], Any]) -> list[tuple[Any, float]]:
    def task(_: int) -> tuple[Any, float]:
        result = function()
        time.sleep(0.2)  # so that the other task takes the other worker
        return result, status_mb("RssAnon")

    return list(sc.range(2, numSlices=2).map(task).collect())


def measure(conf: dict[str, str], name: str, scale: float, repeats: int) -> tuple[Any, float]:
    """The tasks' results, and the megabytes."""
    make, is_broadcast = CASES[name]
    with harness.application(conf) as sc:
        model, use = make(0)  # a tiny one, for which the workers load its library
        idle = min(held for _, held in in_each_worker(sc, partial(use, model)))
        model, use = make(scale)
        shared = sc.broadcast(model) if is_broadcast else None
        function = (lambda: use(shared.value)) if shared else partial(use, model)
        found = [own for _ in range(repeats) for own in in_each_worker(sc, function)]
    return [result for result, _ in found], max(held for _, held in found) - idle


def run(scale: float, repeats: int) -> list[dict[str, Any]]:
    rows = []
    for name, (make, _) in CASES.items():
        if make is array or importlib.util.find_spec("torch"):
            (expected, stock), (results, plugin) = (
                measure(conf, name, scale, repeats) for conf in ({}, ZC)
            )
            if results != expected:
                raise AssertionError(f"{name} gives other results than on stock")
            rows.append(harness.noted({"case": name, "stock_mb": stock, "plugin_mb": plugin}))
    return rows
