"""Runs a step that has a decorated UDF."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from _spark_plugin.host import eval_types, udfs
from _spark_plugin.host.eval_types import Form
from _spark_plugin.host.worker import Command, Step
from spark_itask.errors import FOR_UDF, FOR_UDF_THAT_COULD_REPLAY
from spark_itask.spark import function_names
from spark_itask.spark.executor import current_task


def decorated(step: Step) -> list[Any]:
    """One that the driver could not adapt runs as an undecorated UDF does."""
    own = [function for function in step.functions if hasattr(type(function), "_itask_decorated")]
    return [
        function
        for function in own
        if hasattr(function, "running") or eval_types.kind_of(step.eval_type).form is Form.MAP
    ]


def adapt(
    step: Step, command: Command, narrow: Callable[[int, int], int] = lambda _, rows: rows
) -> Command:
    kind, own = eval_types.kind_of(step.eval_type), decorated(step)
    if not own or kind.form is Form.MAP:  # which is a partition function like any other
        return command
    command = udfs.within(command, partial(_running, own))
    if kind.is_grouped or not current_task().settings.enabled:
        return command
    if kind.form in (Form.AGGREGATE, Form.WINDOW):
        from spark_itask.spark.sql.aggregates import adapted

        # A window's frames, and an undecorated function, need the whole group.
        all_combine = kind.form is Form.AGGREGATE and len(own) == len(step.functions)
        return adapted(command, own if all_combine else [], current_task())
    from spark_itask.spark.sql import pairing, slicing

    if kind.form is Form.ITERATOR:  # which slices its own input
        return udfs.on_batches(command, pairing.one_for_each)
    # The step's UDFs share each batch, so one is run again only if all may be.
    replay = len(own) == len(step.functions) and all(function.replay for function in own)
    most = min(filter(None, (function.max_records for function in own)), default=None)
    could_replay = not replay and all(function.deterministic for function in own)
    advice = FOR_UDF_THAT_COULD_REPLAY if could_replay else FOR_UDF
    names, size = function_names.of(step.functions), slicing.new_size()
    return slicing.in_slices(command, kind, names, size, narrow, replay, most, advice)


@contextmanager
def _running(functions: list[Any]) -> Iterator[None]:
    with ExitStack() as exits:
        for function in functions:
            exits.enter_context(function.running())
        yield
