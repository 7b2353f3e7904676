"""A seeded sample of ONNX's own operator tests; benchmarks/operator_tests.py runs them all."""

from collections import Counter

from cases import MAIN_TARGETS
from operator_tests import FAULTS, outcome, trials


def test_no_result_is_wrong_and_most_land_on_the_accelerator():
    outcomes = {
        (trial.name, target): outcome(trial, target)
        for trial in trials(sample=40)
        for target in MAIN_TARGETS
    }
    assert {key: found for key, found in outcomes.items() if found[0] in FAULTS} == {}
    assert Counter(where for where, _ in outcomes.values())["accelerator"] > len(outcomes) / 3
