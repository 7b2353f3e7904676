"""AMD Radeon ML: the operations that each stage becomes. Its library loads ONNX files itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opfit.analysis.idioms import find_idioms
from opfit.handoff.forms import in_float16
from opfit.handoff.package import Instructions, Package
from opfit.ir import params
from opfit.ir.graph import INT32, Graph, Namer, Node, Value
from opfit.ir.serialize import node_names
from opfit.targets.legality import LegalityChecker

_TEXT = """Radeon ML needs no conversion: load the model that stage-N/operations.json names with
rmlLoadGraphFromFile, or build it from the operations there with rmlCreateOperation."""
_PREFIX = "RML_OP_"
_LAYOUTS = ("SCALAR", "C", "NC", "CHW", "NCHW")
_PAD_MODES = {"constant": "CONSTANT", "edge": "EDGE", "reflect": "REFLECTION"}
_LARGEST = float(np.finfo(np.float32).max)
_COPIED = {
    **dict.fromkeys(("CELU", "ELU", "LEAKY_RELU", "THRESHOLDED_RELU"), ("alpha",)),
    "BATCH_NORM": ("epsilon",),
    "LOCAL_RESPONSE_NORM": ("size", "alpha", "beta", "bias"),
    "SELU": ("alpha", "gamma"),
}
"""The parameters that have the name and the meaning of ONNX's attribute."""
_OPERANDS = {
    **dict.fromkeys(
        ("ADD", "AVG", "DIV", "MAX", "MIN", "MUL", "PARAMETRIC_RELU", "SUB"), ("input1", "input2")
    ),
    **dict.fromkeys(("CONV_2D", "CONV_2D_DEPTHWISE", "CONV_2D_TRANSPOSE"), ("input", "weights")),
    "BATCH_NORM": ("input", "mean", "variance", "scale", "bias"),
    "BIAS_ADD": ("input", "bias"),
    "GEMM": ("input_a", "input_b", "input_c"),
    "POW": ("input", "pow"),
    "QUANTIZE_LINEAR": ("input", "scale", "zero_point"),
    "RESHAPE": ("input", "shape"),
    **dict.fromkeys(("RESIZE_2D_BICUBIC", "RESIZE_2D_NEAREST"), ("input", "size")),
    "SLICE": ("input", "axes", "starts", "ends", "strides"),
}
"""The header's names for the parameters that are operations, where there is more than `input`."""


def write(package: Package) -> Instructions:
    for index in package.accelerated:
        graph = package.stage(index).graph
        if package.quantized:  # Half throughout: the library mishandles Casts to it.
            graph = in_float16(graph, set(graph.nodes), half_borders=True)
        content = {
            "model": package.model(index, graph),
            "operations": _Operations(graph, package.checker).listed,
            "outputs": {name: graph.names[y] for name, y in graph.outputs.items()},
        }
        package.write_json(f"stage-{index}/operations.json", content)
    return Instructions(_TEXT)


class _Operations:
    """In an order in which `rmlCreateOperation` can add them. Each is known by its `output`."""

    def __init__(self, graph: Graph, checker: LegalityChecker) -> None:
        self.listed: list[dict[str, Any]] = []
        self._names, self._unique = graph.names, Namer(graph.names.values())
        self._numbers: dict[str, str] = {}
        assessments, written = checker.assess_graph(graph), node_names(graph)
        kinds = {
            n: (assessments[n].vendor_op or "IDENTITY").removeprefix(_PREFIX) for n in graph.nodes
        }
        idioms = {
            i.nodes[-1]: i for i in find_idioms(graph) if kinds[i.nodes[-1]] == i.name.upper()
        }
        inner = {node for idiom in idioms.values() for node in idiom.nodes}
        filters = {node.operands[1] for node in graph.nodes if node.op.startswith("Conv")}
        for value, name in self._names.items():
            if value.constant or name in graph.inputs:
                self._source(value, name, "OIHW" if value in filters else _LAYOUTS[value.rank])
        for node in graph.nodes:
            self._name, kind = written[node], kinds[node]
            if node in idioms and kind == "STACK":
                parts = [self._names[x.producer.x] for x in node.operands if x.producer]
                self._add(kind, node.y, parts, inputs=parts, axis=node["axis"])
            elif node in idioms:
                self._add(kind, node.y, [self._names[idioms[node].x]])
            elif node not in inner:
                self._node(node, kind)

    def _source(self, value: Value, name: str, layout: str, **data: Any) -> None:
        dtype = INT32 if value.dtype.kind == "i" and value.dtype.itemsize > 1 else value.dtype
        info = {"dtype": f"RML_DTYPE_{dtype.name.upper()}", "layout": f"RML_LAYOUT_{layout}"}
        self._name = name
        kind = "CONST" if value.constant else "PLACEHOLDER"
        data = data or ({"initializer": name} if value.constant else {})
        self._add(kind, value, [], name, tensor_info=info | {"shape": value.shape}, **data)

    def _integers(self, numbers: Any) -> str:
        """A parameter that the header wants as an operation of its own."""
        if (key := repr(numbers)) not in self._numbers:
            value, outer = Value.of(np.array(numbers, INT32)), self._name
            self._numbers[key] = self._unique("parameter")
            self._source(value, self._numbers[key], _LAYOUTS[value.rank], tensor_data=numbers)
            self._name = outer
        return self._numbers[key]

    def _add(
        self, kind: str, y: Value, operands: Sequence[str], output: str = "", /, **others: Any
    ) -> str:
        named = {} if "inputs" in others else dict(zip(_OPERANDS.get(kind, ("input",)), operands))
        output = output or self._names[y]
        entry = {"type": _PREFIX + kind, "name": self._name, "inputs": operands, "output": output}
        self.listed.append(entry | {"shape": y.shape, "params": named | others})
        return output

    def _node(self, node: Node, kind: str) -> None:
        y, operands = node.y, [self._names[x] for x in node.operands]
        others = {name: node[name] for name in _COPIED.get(kind, ())} | _parameters(node, kind)
        match kind:
            case "BATCH_NORM":
                operands = [operands[place] for place in (0, 3, 4, 1, 2)]
            case "CONCAT":
                others = {"inputs": operands, "axis": self._integers(params.axis(node))}
                operands = [*operands, others["axis"]]
            case "RESHAPE" | "FLATTEN":  # The header's FLATTEN has no axis.
                kind, operands = "RESHAPE", [operands[0], self._integers(y.shape)]
            case "RESIZE_2D_NEAREST" | "RESIZE_2D_BICUBIC":
                operands = [operands[0], self._integers(y.shape[2:])]
            case "SLICE":
                taken = params.slices(node) or {0: range(y.shape[0])}
                columns = zip(*((axis, r.start, r.stop, 1) for axis, r in taken.items()))
                operands = [operands[0], *map(self._integers, columns)]
            case "CONV_2D" | "CONV_2D_DEPTHWISE" | "CONV_2D_TRANSPOSE" if operands[2:]:
                unbiased = self._unique(f"{self._names[y]}/unbiased")
                operands = [self._add(kind, y, operands[:2], unbiased, **others), operands[2]]
                kind, others, self._name = "BIAS_ADD", {}, f"{self._name}/bias"
        first = self._add(kind, y, operands[:1] if kind == "IDENTITY" else operands, **others)
        for index, more in enumerate(node.outputs[1:], start=1):
            self._name = f"{self._name}/port"
            self._add("PORT", more, [first], index=index)


def _parameters(node: Node, kind: str) -> dict[str, Any]:
    """Those that are plain numbers, by the header's names."""
    if kind.startswith("REDUCE_"):
        return {"keep_dims": bool(node["keepdims"]), "axes": params.reduced_axes(node)}
    if kind.startswith(("CONV_2D", "POOL_2D")) and "GLOBAL" not in kind:
        return _window(node)
    match kind:
        case "CAST":
            return {"cast_to": f"RML_DTYPE_{node.y.dtype.name.upper()}"}
        case "CLIP":
            return {
                "min": max(node.attrs.get("min", -np.inf), -_LARGEST),
                "max": min(node.attrs.get("max", np.inf), _LARGEST),
            }
        case "DEPTH_TO_SPACE" | "SPACE_TO_DEPTH":
            return {"block_size": node["blocksize"]}
        case "GEMM":
            scales = {name: node.attrs.get(name, 1.0) for name in ("alpha", "beta")}
            return scales | {
                "transpose_a": bool(node.get("transA")),
                "transpose_b": bool(node.get("transB")),
            }
        case "LOCAL_RESPONSE_NORM":
            return {"cross_channel": True}
        case "PAD":
            starts, ends = zip(*params.pad_widths(node))
            mode, value = f"RML_PAD_MODE_{_PAD_MODES[node['mode']]}", node["constant_value"] or 0
            return {"mode": mode, "value": value, "start_padding": starts, "end_padding": ends}
        case "SQUEEZE":
            ones = [axis for axis, size in enumerate(node.x.shape) if size == 1]
            return {"axes": node["axes"] or ones}
        case "TOP_K":
            return {"axis": node["axis"], "k": node["k"]}
        case "TRANSPOSE":
            return {"axes": params.permutation(node)}
        case "UNSQUEEZE":
            return {"axes": node["axes"]}
    return {}


def _window(node: Node) -> dict[str, Any]:
    window = params.window(node)
    sizes = {"strides": window.strides, "dilations": window.dilations}
    sizes |= {"start_paddings": window.pads[:2], "end_paddings": window.pads[2:]}
    others: dict[str, Any] = {"padding_type": "RML_PADDING_EXPLICIT"}
    if node.op.endswith("Pool"):
        sizes["kernel_size"], others["ceil_mode"] = window.kernel, bool(node["ceil_mode"])
    else:
        others["num_groups"] = node["group"]
    if node.op == "ConvTranspose":
        sizes["output_shape"] = node.y.shape[2:]
        sizes["output_paddings"] = node["output_padding"] or (0, 0)
    return others | {name: dict(zip("hw", pair)) for name, pair in sizes.items()}
