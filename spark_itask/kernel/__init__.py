"""The per-record loops: the C extension's where it is built, or else their portable twins.

portable            the runtime's loops in Python, which specify those in ../native
portable_operators  the same for the operators
weights, sizers     the same for estimating a record's bytes
"""

# ruff: noqa: F403, F405

import os
import sys

from spark_itask.kernel import sizers

NATIVE = sys.platform == "linux" and not os.environ.get("SPARK_ITASK_PORTABLE")

if NATIVE:
    try:
        from spark_itask._native import *
    except ImportError:
        NATIVE = False
if not NATIVE:
    from spark_itask.kernel.portable import *
    from spark_itask.kernel.portable_operators import *
    from spark_itask.kernel.weights import *

for _kind, _sizer in sizers.BY_CLASS.items():
    weigh_by(_kind, _sizer)
weigh_tables_with(sizers.size_of_table)
