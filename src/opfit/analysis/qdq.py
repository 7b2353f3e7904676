"""Pairs of a QuantizeLinear and the DequantizeLinear that undoes it."""

from __future__ import annotations

import numpy as np

from opfit.ir.graph import Node


def paired_quantizer(node: Node) -> Node | None:
    """The QuantizeLinear whose codes a node dequantizes, with the same constant parameters."""
    quantizer = node.x.made_by("QuantizeLinear") if node.op == "DequantizeLinear" else None
    if quantizer is None or not all(x.constant for n in (node, quantizer) for x in n.operands[1:]):
        return None
    sides = ([x.data if x else 0 for x in (n.input(1), n.input(2))] for n in (node, quantizer))
    return quantizer if all(map(np.array_equiv, *sides)) else None
