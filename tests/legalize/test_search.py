"""The search, with a few rewrites of its own and a target that lacks some operators."""

from graphs import example_graph

from opfit.ir.graph import nodes_between
from opfit.legalize.conversion_target import ConversionTarget
from opfit.legalize.search import Root, Search
from opfit.legalize.trace import Trace
from opfit.rewrites import rewrite
from opfit.rewrites.base import Arithmetic, require
from opfit.targets.catalog import load_target
from opfit.targets.legality import LegalityChecker


@rewrite("Neg")
def by_product(b, node):
    return b.mul(node.x, -1)


@rewrite("Neg")
def by_two_products(b, node):
    return b.mul(b.mul(node.x, 2), -0.5)


@rewrite("Neg")
def by_difference(b, node):
    return b.sub(0, node.x)


@rewrite("Sub")
def by_negation(b, node):
    return b.add(node.x, b.op("Neg", node.operands[1]))


@rewrite("Sub")
def by_sum(b, node):
    return b.add(node.x, b.mul(node.operands[1], -1))


@rewrite("Neg")
def unwilling(b, node):
    require(False, "it is Tuesday")


@rewrite("Neg")
def broken(b, node):
    return b.concat([node.x, node.x], 1)


@rewrite("Neg", finite_only=True)
def spreading(b, node):
    return b.mul(node.x, -1)


def lowered(*rewrites, explain=True, **root):
    """The operators that stand for a Neg, and the trace."""
    graph = example_graph("x[1,4,8,8] | y = Neg(x)")[0]
    (node,) = graph.nodes
    target = ConversionTarget(LegalityChecker(load_target("spacemit"), deny=["Neg", "Sub"]))
    trace = Trace(node.name if explain else None)
    search = Search(target, rewrites, graph.inputs.values(), Arithmetic(), trace)
    outputs = search.lower(Root(node, **root))
    return outputs and [each.op for each in nodes_between((), outputs)], trace


def outcomes(trace):
    return {attempt.rewrite: attempt.outcome for attempt in trace.attempts[1:]}


def test_the_cheapest_chain_wins_in_either_order():
    ops, trace = lowered(by_two_products, by_product)
    assert (ops, outcomes(trace)) == (
        ["Mul"],
        {"by-two-products": "beaten", "by-product": "chosen"},
    )
    assert lowered(by_product, by_two_products)[0] == ["Mul"]
    assert lowered(by_two_products, by_product, explain=False)[0] == ["Mul"]


def test_a_dearer_chain_is_given_up_half_way():
    _, trace = lowered(by_two_products, by_difference, by_sum)
    assert outcomes(trace)["by-difference"] == "pruned"


def test_what_a_rewrite_makes_is_lowered_in_turn():
    ops, trace = lowered(by_difference, by_sum)
    (step,) = (each for each in trace.attempts[-1].attempts if each.outcome == "chosen")
    assert (ops, step.rewrite, step.op) == (["Mul", "Add"], "by-sum", "Sub")


def test_a_circle_ends():
    ops, trace = lowered(by_difference, by_negation)
    assert (ops, trace.attempts[-1].detail) == (None, "no chain places its Sub")


def test_declining_and_a_fault_are_told_apart():
    ops, trace = lowered(unwilling, broken, by_product)
    assert outcomes(trace) == {"unwilling": "declined", "broken": "fault", "by-product": "chosen"}
    assert (ops, trace.attempts[1].detail, [*trace.faults]) == (
        ["Mul"],
        "it is Tuesday",
        ["broken"],
    )


def test_a_rewrite_that_spreads_nan_keeps_off_a_node_that_may_read_one():
    assert lowered(spreading)[0] == ["Mul"]
    assert lowered(spreading, is_finite=False)[0] is None


def test_a_chain_that_cannot_win_is_not_built():
    @rewrite("Neg")
    def in_many_parts(b, node):
        b.expect(nodes=100)
        raise AssertionError("it was built")

    _, trace = lowered(by_two_products, in_many_parts)
    assert outcomes(trace)["in-many-parts"] == "pruned"
