import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests import spark_home

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "deep", settings.get_profile("seeded"), derandomize=False, max_examples=5000
)
settings.register_profile("brief", settings.get_profile("seeded"), max_examples=20)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
# The tests start many short-lived JVMs, whose optimizing compiler and parallel collector would
# never pay for themselves.
_QUICK = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
os.environ.setdefault("SPARK_SUBMIT_OPTS", f'{_QUICK} "-Dspark.executor.extraJavaOptions={_QUICK}"')


@pytest.fixture(autouse=True, scope="session")
def _prepare_spark(request, tmp_path_factory):
    if any(item.get_closest_marker("spark") for item in request.session.items):
        from pyspark import cloudpickle

        # Workers cannot import the tests, just as they cannot import a user's script.
        cloudpickle.register_pickle_by_value(sys.modules["tests"])
        os.environ["SPARK_HOME"] = str(spark_home.with_bytecode(tmp_path_factory.mktemp("home")))
