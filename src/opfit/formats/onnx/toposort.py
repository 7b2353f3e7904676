"""Putting a file's nodes in an order that can run, or saying why there is none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import onnx

from opfit.errors import OpfitError

BROKEN_GRAPH = "The graph is broken: export the model again, or undo the last edit to it."


def in_order(
    nodes: Sequence[onnx.NodeProto], is_given: Callable[[str], bool]
) -> Iterator[onnx.NodeProto]:
    """Each node after its producers, and otherwise as listed.

    `is_given` says whether a name is defined so far; the caller defines each node's outputs.
    """
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise OpfitError(f"Tensor {name!r} is defined twice.", BROKEN_GRAPH)
    done, waiting = set(), set()
    for first in range(len(nodes)):
        stack = [first]
        while stack:
            index = stack[-1]
            missing = [] if index in done else [n for n in _reads(nodes[index]) if not is_given(n)]
            if not missing:
                stack.pop()
                if index not in done:
                    done.add(index)
                    yield nodes[index]
                continue
            if index in waiting:
                raise OpfitError(f"The graph has a cycle through {missing[0]!r}.", BROKEN_GRAPH)
            waiting.add(index)
            for name in missing:
                if name not in producers:
                    reader = nodes[index].name or nodes[index].op_type
                    cause = f"Node {reader!r} reads {name!r}, which nothing defines."
                    raise OpfitError(cause, BROKEN_GRAPH)
                stack.append(producers[name])


def _reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            names += outer_names(attribute.g)
    return names


def outer_names(graph: onnx.GraphProto) -> list[str]:
    """The names that a subgraph takes from the graphs around it."""
    own = {entry.name for entry in graph.input} | {entry.name for entry in graph.initializer}
    own.update(entry.values.name for entry in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in _reads(node)]
    return [name for name in (*read, *(entry.name for entry in graph.output)) if name not in own]
