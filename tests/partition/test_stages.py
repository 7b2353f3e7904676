import itertools
import random
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from models import model, normal

from opfit.analysis.work import macs
from opfit.formats.onnx.load import load
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Graph, Value
from opfit.ir.serialize import to_proto
from opfit.partition.stages import partition
from opfit.partition.summary import summarize
from opfit.session import Session

WEIGHTS = {"w": normal(64, 64), "tiny": normal(64, 1), "up": normal(1, 64), "big": normal(64, 512)}


def split(text, refused=("Sin",), **weights):
    """The stages, once it is checked that they are valid models and give the model's outputs."""
    proto = model(text, **WEIGHTS, **weights)
    graph = load(proto).graph
    stages = partition(graph, [node for node in graph.nodes if node.op in refused])
    feeds = {
        name: normal(*(d if isinstance(d, int) else 2 for d in value.dims))
        for name, value in graph.inputs.items()
    }
    tensors = dict(feeds)
    for stage in stages:
        assert stage.nodes == stage.graph.nodes
        written = to_proto(stage.graph, 17)
        onnx.checker.check_model(written, full_check=True)
        tensors |= Session(written.SerializeToString()).run(tensors)
    for name, expected in Session(proto.SerializeToString()).run(feeds).items():
        np.testing.assert_array_equal(tensors[name], expected)
    return stages


def layout(stages):
    return " | ".join(" ".join([s.device[0], *(node.op for node in s.nodes)]) for s in stages)


def reasons(stages):
    return {node.name: reason for stage in stages for node, reason in stage.reasons.items()}


def chain(*ops):
    names = ["x", *(f"t{index}" for index in range(len(ops) - 1)), "y"]
    lines = [f"{b} = {op.replace('_', a)}" for op, a, b in zip(ops, names, names[1:])]
    return f"(float[1,64] x) => (float[?,?] y) {{ {' '.join(lines)} }}"


DENSE, TINY, UP, SIN, RELU = "MatMul(_, w)", "MatMul(_, tiny)", "MatMul(_, up)", "Sin(_)", "Relu(_)"
BIG, SUM = "MatMul(_, big)", "ReduceSum(_)"


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        ([RELU, DENSE, SUM], "a Relu MatMul ReduceSum"),
        ([DENSE, SIN, DENSE], "a MatMul | h Sin | a MatMul"),
        ([SIN, RELU, DENSE, RELU, SIN], "h Sin | a Relu MatMul Relu | h Sin"),
        ([DENSE, SIN, RELU, SIN], "a MatMul | h Sin Relu Sin"),
        ([DENSE, SUM, RELU, SIN], "a MatMul ReduceSum Relu | h Sin"),
        ([SIN, SUM, RELU, UP], "h Sin ReduceSum | a Relu MatMul"),
        ([TINY, "Tile(_, twice)", SIN], "a MatMul | h Tile Sin"),
        ([TINY, "Tile(_, twice)"], "a MatMul Tile"),
        ([TINY, SIN, UP, BIG], "h MatMul Sin | a MatMul MatMul"),
        ([DENSE, DENSE, SIN, TINY], "a MatMul MatMul | h Sin MatMul"),
        ([DENSE, SIN, TINY, SIN, UP, DENSE], "a MatMul | h Sin MatMul Sin | a MatMul MatMul"),
        ([RELU, SIN, SUM, RELU], "a Relu | h Sin | a ReduceSum Relu"),
        (["Flatten(_)", SIN, RELU, "Flatten(_)"], "h Flatten Sin | a Relu Flatten"),
        (["Flatten(_)", SIN, "Flatten(_)"], "h Flatten Sin Flatten"),
        (["Flatten(_)"], "a Flatten"),
        ([SIN], "h Sin"),
    ],
)
def test_chains(ops, expected):
    assert layout(split(chain(*ops), twice=[2, 2])) == expected


def test_each_host_node_has_its_reason():
    stages = split(chain(TINY, RELU, SIN, UP, BIG, SUM, "Tile(_, twice)", SIN), twice=[2, 2])
    assert reasons(stages) == {
        "t0": "small stage",
        "t1": "dependency",
        "t2": "refused",
        "t6": "fewer bytes",
        "y": "refused",
    }


def test_one_stage_is_kept_when_all_are_small():
    stages = split(chain(*[TINY, SIN, UP, SIN] * 60))
    assert [stage.device for stage in stages].count("accelerator") == 1


def test_one_stage_is_kept_when_all_the_multiply_adds_are_refused():
    stages = split(chain(RELU, DENSE, RELU, RELU, DENSE, RELU), refused=["MatMul"])
    assert layout(stages) == "h Relu MatMul | a Relu Relu | h MatMul Relu"


def test_parallel_branches_share_their_stages():
    stages = split("""(float[1,64] x) => (float[1,64] y) {
        a = MatMul(x, w) b = Sin(a) c = MatMul(b, w)
        d = Relu(x) e = MatMul(d, w) f = Sin(e) g = MatMul(f, w) y = Add(c, g) }""")
    assert layout(stages) == "a MatMul Relu MatMul | h Sin Sin | a MatMul MatMul Add"


def test_a_refused_side_branch_joins_a_host_stage_that_exists():
    stages = split("""(float[1,64] x) => (float[1,64] y, float[1,64] z) {
        z = Sin(x) a = MatMul(x, w) y = Sin(a) }""")
    assert layout(stages) == "a MatMul | h Sin Sin"


def test_a_tensor_with_several_readers_is_counted_once():
    stages = split(
        """(float[1,64] x) => (float[1,40] y, float[1,40] z) {
        a = MatMul(x, w) b = Gather(a, i) c = Gather(a, j) y = Sin(b) z = Sin(c) }""".replace(
            "Gather", "Gather<axis=1>"
        ),
        i=np.arange(40),
        j=np.arange(40) + 1,
    )
    assert layout(stages) == "a MatMul | h Gather Gather Sin Sin"


def test_data_dependent_shapes_stay_on_the_host():
    stages = split("""(float[1,64] x) => (float[1,64] y) {
        a = MatMul(x, w) b = NonZero(a) c = Cast<to=1>(b) d = ReduceSum(c) e = Mul(a, d)
        y = MatMul(e, w) }""")
    assert layout(stages) == "a MatMul | h NonZero Cast ReduceSum Mul | a MatMul"
    assert reasons(stages)["c"] == "open shape"


def test_a_shape_that_is_merely_not_pinned_may_cross():
    assert layout(split("(float[N,64] x) => (float[N,64] y) { a = Sin(x) y = MatMul(a, w) }")) == (
        "h Sin | a MatMul"
    )


def test_quantized_weights_go_with_each_reader_and_pairs_stay_whole():
    stages = split(
        """(float[1,64] x) => (float[1,64] y) {
        v = DequantizeLinear(q, s) a = MatMul(x, v) b = QuantizeLinear(a, s)
        c = DequantizeLinear(b, s) d = Sin(c) y = MatMul(d, v) }""",
        q=np.ones((64, 64), np.int8),
        s=np.float32(0.1),
    )
    assert layout(stages) == (
        "a DequantizeLinear MatMul QuantizeLinear DequantizeLinear | h Sin "
        "| a DequantizeLinear MatMul"
    )


@pytest.mark.parametrize("last", ["Relu", "Sin"])
def test_outputs_that_repeat_an_input_a_constant_or_each_other(last):
    stages = split(f"""(float[1,64] x, float[2] unused)
        => (float[1,64] x, float[1,64] copy, float[64,64] c, float[1,64] y, float[1,64] z) {{
        copy = Identity(x) c = Identity(w) a = MatMul(x, w) y = {last}(a) z = Identity(y) }}""")
    assert [stage.device for stage in stages] == ["accelerator", "host"]
    assert {"x", "copy", "c"} <= stages[1].graph.outputs.keys()


def test_a_model_of_no_nodes_is_one_host_stage():
    assert layout(split("(float[1] x) => (float[1] y) { y = Identity(x) }")) == "h"


def test_invented_names_are_those_of_the_whole():
    builder, x = Builder(), Value(FLOAT32, (1, 64))
    y = x
    for op in ("MatMul", "Sin") * 2:
        y = builder.op(op, y, *[WEIGHTS["w"]] * (op == "MatMul"))
    graph = Graph({"x": x}, {"y": y})
    for stage in partition(graph, [node for node in graph.nodes if node.op == "Sin"]):
        assert stage.graph.names.items() <= graph.names.items()


def test_the_summary():
    stages = split(chain(DENSE, SIN, DENSE, BIG))
    engines = ["NN", None, "NN", "TP"]
    nodes = [node for stage in stages for node in stage.nodes]
    assessed = {n: SimpleNamespace(verdict="ok", engine=e) for n, e in zip(nodes, engines)}
    placement = summarize(stages, assessed)
    assert (placement.accelerator_stages, placement.macs, placement.share) == (2, 40960, 1)
    assert placement.share_by_engine == {"TP": 0.8, "NN": 0.2}
    assert placement.border_bytes == 4 * (3 * 64 + 512)
    assert [(r.stage, r.producers) for r in placement.nodes] == [
        (0, ()),
        (1, (0,)),
        (2, (1,)),
        (2, (2,)),
    ]
    assert placement.nodes[3].signature == "float[1,64], float[64,512] -> float[1,512]"
    assert summarize(stages, assessed, records=False).nodes == ()


def random_graph(seed, size, reach):
    """Each MatMul has the same work, and nodes read from the last `reach` values."""
    draw, builder = random.Random(seed), Builder()
    values = [Value(FLOAT32, (1, 12))]
    for index in range(size):
        x, other = (draw.choice(values[-reach:]) for _ in range(2))
        kind = "MatMul" if index == size // 2 else draw.choice(["MatMul", "Sin", "Resize", "Join"])
        if kind == "MatMul":
            y = builder.op("MatMul", x, normal(x.size, 36 // x.size))
        elif kind == "Sin":
            y = builder.op("Sin", x)
        else:
            joined = builder.concat([x, other], 1) if kind == "Join" else x
            y = builder.op("Gather", joined, np.zeros(draw.choice([2, 3, 6, 18]), int), axis=1)
        values.append(y)
    read = {v for node in Graph({}, dict(enumerate(values))).nodes for v in node.inputs}
    return Graph({"x": values[0]}, {f"y{i}": v for i, v in enumerate(values) if v not in read})


def price(graph, levels):
    """Accelerator stages, all stages, and the bytes into and out of accelerator stages."""
    crossing = 0
    for value, readers in graph.consumers.items():
        home = levels.get(value.producer, 0)
        away = {levels[reader] for reader in readers} - {home}
        leaves = home % 2 and bool(away or value in graph.output_values)
        crossing += 0 if value.constant else value.nbytes * (leaves + sum(a % 2 for a in away))
    used = set(levels.values())
    return sum(level % 2 for level in used), len(used), crossing


def every_assignment(nodes, levels):
    if len(levels) == len(nodes):
        yield levels
        return
    node = nodes[len(levels)]
    lowest = max((levels[v.producer] for v in node.operands if v.producer), default=0)
    for level in range(lowest, 7):
        if level % 2 != (1 if node.op == "Sin" else 0 if macs(node) else None):
            yield from every_assignment(nodes, levels | {node: level})


@pytest.mark.parametrize(("seed", "reach"), list(itertools.product(range(30), (1, 3))))
def test_against_every_assignment(seed, reach):
    graph = random_graph(seed, 6, reach)
    stages = partition(graph, [node for node in graph.nodes if node.op == "Sin"])
    first = int(stages[0].device == "accelerator")
    found = price(graph, {n: i for i, s in enumerate(stages, first) for n in s.nodes})
    best = min(price(graph, levels) for levels in every_assignment(graph.nodes, {}))
    # Borders are drawn one at a time, which is exact in bytes where there are no branches.
    assert found == best if reach == 1 else found[:2] == best[:2]
