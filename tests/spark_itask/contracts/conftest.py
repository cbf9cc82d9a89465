import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_full_collections():
    """Each replay runs one, which need not look at all that pytest has loaded."""
    gc.freeze()
    yield
    gc.unfreeze()
