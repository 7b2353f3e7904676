"""Reading the subgraphs of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from opfit.errors import OpfitError
from opfit.formats.onnx.toposort import outer_names
from opfit.ir.builder import rebuild
from opfit.ir.graph import Body, Graph, Namer, Node, Value
from opfit.ir.types import value_of_type


class BadNode(OpfitError):
    """A node cannot take its inputs. In a branch, that only means the branch is never taken."""


@dataclass(slots=True)
class Subgraphs:
    """A node's subgraphs, by the name of their attribute."""

    captured: list[Value]
    """What they read from outside, constants aside."""
    bodies: dict[str, Body] = field(default_factory=dict)
    failures: dict[str, BadNode] = field(default_factory=dict)

    def inlined(self, name: str) -> list[Value]:
        """The outputs of a branch, computed straight from the values outside it."""

        def keep_version(old: Node, new: Node) -> Sequence[Value]:
            outputs = [y.twin() for y in new.outputs]
            return Node(new.op, new.inputs, new.attrs, outputs, new.origin, old.written_as).outputs

        body = self.bodies[name]
        graph = rebuild(body.graph, keep_version, dict(zip(body.captures, self.captured)))
        return list(graph.outputs.values())


def read_subgraphs(
    attributes: Sequence[onnx.AttributeProto],
    outside: Mapping[str, Value],
    read: Callable[[onnx.GraphProto, dict[str, Value]], Sequence[Value]],
) -> Subgraphs:
    """`read` gives a graph's outputs, from the values of the names that it does not define."""
    outer = {name: outside[name] for given in attributes for name in outer_names(given.g)}
    captured = {name: value for name, value in outer.items() if value and not value.constant}
    placeholders = {name: value.twin() for name, value in captured.items()}
    found = Subgraphs(list(captured.values()))
    for given in attributes:
        inputs = {entry.name: value_of_type(entry.type, entry.name) for entry in given.g.input}
        try:
            results = read(given.g, outer | placeholders | inputs)
        except BadNode as failure:
            found.failures[given.name] = failure
            continue
        unique = Namer()
        outputs = {unique(entry.name): value for entry, value in zip(given.g.output, results)}
        found.bodies[given.name] = Body(Graph(inputs, outputs), tuple(placeholders.values()))
    return found
