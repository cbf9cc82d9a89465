"""The per-record loops: the C extension's where it is built, or else the portable ones."""

import os
import sys
from decimal import Decimal
from io import BytesIO, StringIO

from spark_itask.kernel import sizers, weights

NATIVE = sys.platform == "linux" and not os.environ.get("SPARK_ITASK_PORTABLE")

if NATIVE:
    try:
        import spark_itask._native as _loops
    except ImportError:
        NATIVE = False
if not NATIVE:
    from spark_itask.kernel import portable as _loops  # type: ignore[no-redef]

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
weigh = _loops.weigh if NATIVE else weights.weigh


def weigh_by(kind: type, sizer: weights.Sizer) -> None:
    """Has both kernels weigh a class's instances by `sizer`, in place of their fields."""
    weights.weigh_by(kind, sizer)
    if NATIVE:
        _loops.weigh_by(kind, sizer)


weigh_by(BytesIO, sizers.size_of_bytes_io)
weigh_by(StringIO, sizers.size_of_string_io)
weigh_by(Decimal, Decimal.__sizeof__)
weights.weigh_tables_with(sizers.size_of_table)
if NATIVE:
    _loops.weigh_tables_with(sizers.size_of_table)
