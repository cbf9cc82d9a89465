"""The class that the setting names."""

from typing import Any

from pyspark.serializers import CloudPickleSerializer

import _spark_itask_hook

_spark_itask_hook.install()  # for a Python that has not run the .pth file


class ZCSerializer(CloudPickleSerializer):
    """Routes a SparkContext's shuffles through the exchange space.

    All else that a context serializes (`parallelize`, `cache`, `collect`, saved files) must outlive
    any chunk, so as a serializer this is Spark's own, and it travels as that.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return CloudPickleSerializer, (), self.__dict__
