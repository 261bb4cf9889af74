"""Trace the kernels with the promotion rules that the public functions set for them."""

import pytest

from jaxtls._core.arrays import use_standard_promotion


@pytest.fixture(autouse=True)
def standard_promotion():
    with use_standard_promotion():
        yield
