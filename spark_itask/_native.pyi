"""Each name has the signature and the contract of its portable twin."""

from spark_itask.kernel.portable import *  # noqa: F403
from spark_itask.kernel.portable_operators import *  # noqa: F403
from spark_itask.kernel.weights import *  # noqa: F403
