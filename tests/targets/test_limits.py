"""Each limit admits the graph just inside it, and refuses the one just outside."""

import pytest
from targets.checking import assess_all
from targets.limits import rml, sima, snpe, spacemit, synap
from targets.limits.edges import Edge

from opfit.targets.catalog import builtin_names, load_target
from opfit.targets.schema import Rule, Target
from opfit.targets.wording import sentence

EDGES = sima.EDGES | spacemit.EDGES | synap.EDGES | snpe.EDGES | rml.EDGES
CASES = [
    pytest.param(target, edge, id=f"{target}-{index}-{edge.property}")
    for target, edges in EDGES.items()
    for index, edge in enumerate(edges)
]


def rules(target: Target, key: str) -> list[Rule]:
    return [*target.rules_of(key), Rule(property="types", one_of=target.types_of(key))]


def broken(name: str, edge: Edge, outside: bool) -> dict[tuple[str, str | None, str], str]:
    """The verdicts, by operator, property and sentence. A table entry has no property."""
    target = load_target(name)
    opset = edge.opset if isinstance(edge.opset, int) else edge.opset[outside]
    text = edge.filled(edge.outside if outside else edge.inside)
    found = {}
    for assessment in assess_all(target, text, opset, precision=edge.precision):
        key = (assessment.vendor_op or "").removeprefix(target.prefix)
        by_sentence = {sentence(rule): rule for rule in rules(target, key)} if key else {}
        for violation in assessment.violations:
            rule = by_sentence.get(violation.rule)
            found[key, rule.property if rule else None, violation.rule] = violation.verdict
    return found


@pytest.mark.parametrize(("target", "edge"), CASES)
def test_a_limit_lies_between_its_two_graphs(target, edge):
    inside, outside = broken(target, edge, False), broken(target, edge, True)
    assert all(key[1] is None and inside[key] in ("slow", "risky") for key in inside), inside
    assert edge.verdict in [outside[key] for key in outside if key[1] == edge.property]


@pytest.mark.parametrize("name", builtin_names())
def test_every_rule_has_its_two_graphs(name):
    target = load_target(name)
    parent = load_target(target.extends) if target.extends else Target()
    shown = {(key, text) for edge in EDGES[name] for key, _, text in broken(name, edge, True)}
    missing = [
        (key, sentence(rule))
        for key, operator in target.ops.items()
        for rule in operator.require
        if (key not in parent.ops or rule not in parent.ops[key].require)
        and (key, sentence(rule)) not in shown
        and rule.property != "kernel_shape_agrees"  # No valid graph breaks it: see test_judge.
    ]
    texts = {text for _, text in shown}
    missing += [r for r in target.require if r not in parent.require and sentence(r) not in texts]
    assert not missing
