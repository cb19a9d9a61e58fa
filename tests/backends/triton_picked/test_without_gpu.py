"""The kernels for picked keys, interpreted and compiled for each card."""

import pytest

from tests.backends.triton_picked import cases
from tests.backends.triton_picked.cases import CASES
from tests.backends.triton_workers import interpreted

pytest.importorskip("triton")


@pytest.mark.parametrize("name", CASES)
def test_interpreted_kernels_match_the_formula(name):
    interpreted(cases.check_interpreted, CASES[name])
