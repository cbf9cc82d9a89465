import os
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "deep", settings.get_profile("quick"), derandomize=False, max_examples=5000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
# The tests start many short-lived JVMs, whose optimizing compiler would never pay for itself.
_QUICK = "-XX:TieredStopAtLevel=1"
os.environ.setdefault("SPARK_SUBMIT_OPTS", f"{_QUICK} -Dspark.executor.extraJavaOptions={_QUICK}")


@pytest.fixture(autouse=True, scope="session")
def _tests_travel_by_value(request):
    """Workers cannot import the tests, just as they cannot import a user's script."""
    if any(item.get_closest_marker("spark") for item in request.session.items):
        from pyspark import cloudpickle

        cloudpickle.register_pickle_by_value(sys.modules["tests"])
