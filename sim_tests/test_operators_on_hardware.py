"""Operators that the passes lower to plain convolutions, through the RTL."""

import pytest
from harness import ENGINES, check_on
from operator_cases import CASES

LOWERED = ["grouped", "1-D", "1-D causal", "pad", "max pool of least padding", "crop of a convolution", "limits"]


@pytest.mark.parametrize("name", [*LOWERED, "logistic end", "segmenter"])
def test_case_is_exact(name, rng):
    check_on(ENGINES["2,4,4,4"], CASES[name](rng), rng)
