"""A seeded sample of the suites that tests/conformance.py runs whole."""

import random

import pytest

import conformance
from support import quick


@pytest.mark.parametrize("seed", quick(range(4), 1))
@pytest.mark.tooling
def test_a_sample_of_the_outside_suites(seed):
    groups = random.Random(seed).sample(conformance.groups(), 8)
    verdicts = [(group, *verdict) for group in groups for verdict in conformance.run_group(group, samples=2)]
    assert not [verdict for verdict in verdicts if verdict[1] == conformance.FAILED]
    assert any(verdict[1] == conformance.GPU for verdict in verdicts)
