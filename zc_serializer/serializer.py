"""The class that the setting names."""

import _spark_itask_hook
from zc_serializer.spark.driver import RoutingSerializer

_spark_itask_hook.install()  # for a Python that has not run the .pth file


class ZCSerializer(RoutingSerializer):
    """Routes a SparkContext's shuffles through the exchange space.

    All else that a context serializes (`parallelize`, `cache`, `collect`, saved files) must outlive
    any chunk, so as a serializer this is Spark's own, and it travels as that.
    """
