"""The collector's thresholds are the user's, once a table is filled."""

import gc

import pytest

from _spark_plugin import collector


@pytest.fixture(autouse=True)
def thresholds():
    before = gc.get_threshold()
    yield before
    gc.set_threshold(*before)


@pytest.mark.parametrize("allowed", [True, False])
def test_a_threshold_that_the_user_sets_meanwhile_stays(allowed, monkeypatch):
    monkeypatch.setattr(collector, "_allowed", allowed)
    with collector.young_only():
        gc.set_threshold(500, 5, 3)
    assert gc.get_threshold()[:2] == (500, 5)
    assert gc.get_threshold()[2] in (3, 0)  # 0 where the collector has two generations


def test_tables_of_two_threads_may_end_in_either_order(thresholds):
    first, second = collector.young_only(), collector.young_only()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert gc.get_threshold() == thresholds
