"""The per-record loops: the C extension's where it is built, or else the portable ones."""

import os
import sys
from typing import Any

NATIVE = sys.platform == "linux" and not os.environ.get("SPARK_ITASK_PORTABLE")

if NATIVE:
    try:
        from spark_itask import _native as _loops
    except ImportError:
        NATIVE = False
if not NATIVE:
    from spark_itask import portable as _loops  # type: ignore[no-redef]

Gate = _loops.Gate
Merge = _loops.Merge
Outflow = _loops.Outflow
current_owner = _loops.current_owner
deal = _loops.deal
fold = _loops.fold
fold_packed = _loops.fold_packed
pack = _loops.pack
release_reserve = _loops.release_reserve
take = _loops.take
trim = _loops.trim
unpack = _loops.unpack
unpack_lazily = _loops.unpack_lazily
unwatch = _loops.unwatch
usage = _loops.usage
watch = _loops.watch
weigh = _loops.weigh


def _weigh_table(table: Any) -> int:
    if not hasattr(table, "memory_usage"):
        return int(getattr(table, "nbytes", 0))
    # Counting every string of a frame would cost as much as the function's own work.
    sample = table.iloc[:: max(len(table) // 64, 1)]
    sizes = sample.memory_usage(index=False, deep=True)
    return int(sizes.sum() if table.ndim == 2 else sizes) * len(table) // max(len(sample), 1)


_loops.weigh_tables_with(_weigh_table)
