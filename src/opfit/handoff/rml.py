"""AMD Radeon ML: the operations that each stage becomes. Its library loads ONNX files itself."""

from __future__ import annotations

from typing import Any

from opfit.handoff.forms import in_float16
from opfit.handoff.package import Instructions, Package
from opfit.ir.graph import Graph
from opfit.ir.serialize import node_names
from opfit.targets.legality import LegalityChecker

_TEXT = """Radeon ML needs no conversion: load the model that stage-N/operations.json names with
rmlLoadGraphFromFile, or build it from the operations there with rmlCreateOperation."""


def write(package: Package) -> Instructions:
    for index in package.accelerated:
        graph = package.stage(index).graph
        operations = _operations(graph, package.checker)
        if package.quantized:  # Half throughout: the library mishandles Casts to it.
            graph = in_float16(graph, set(graph.nodes), half_borders=True)
        content = {"model": package.model(index, graph), "operations": operations}
        package.write_json(f"stage-{index}/operations.json", content)
    return Instructions(_TEXT)


def _operations(graph: Graph, checker: LegalityChecker) -> list[dict[str, Any]]:
    """In an order in which `rmlCreateOperation` can add them."""
    names, written, operations = graph.names, node_names(graph), []

    def add(kind: str | None, name: str, inputs: list[str], output: str, shape: Any) -> None:
        entry = {"type": kind, "name": name, "inputs": inputs, "output": output, "shape": shape}
        operations.append(entry)

    for value, name in names.items():
        if not value.producer:
            add(
                f"RML_OP_{'CONST' if value.constant else 'PLACEHOLDER'}", name, [], name, value.dims
            )
    for node in graph.nodes:
        kind, name = checker.assess_graph(graph)[node].vendor_op or "RML_OP_IDENTITY", written[node]
        inputs, output = [names[value] for value in node.operands], names[node.y]
        if node.op in ("Conv", "ConvTranspose") and len(inputs) > 2:
            add(kind, name, inputs[:2], f"{output}/unbiased", node.y.dims)
            kind, name, inputs = (
                "RML_OP_BIAS_ADD",
                f"{name}/bias",
                [f"{output}/unbiased", inputs[2]],
            )
        add(kind, name, inputs, output, node.y.dims)
    return operations
