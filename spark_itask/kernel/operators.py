"""The operators' per-record loops, from wherever the runtime's own come."""

from spark_itask import kernel

if not kernel.NATIVE:
    from spark_itask.kernel.portable_operators import (
        Combiner,
        Grouper,
        join,
        release,
        results,
        scatter,
        sort_plain,
        tag,
    )
else:
    from spark_itask._native import (
        Combiner,
        Grouper,
        join,
        release,
        results,
        scatter,
        sort_plain,
        tag,
    )

__all__ = ["Combiner", "Grouper", "join", "release", "results", "scatter", "sort_plain", "tag"]
