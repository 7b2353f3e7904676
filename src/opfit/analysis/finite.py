"""Whether a tensor may hold an infinity or a NaN although the model works as meant."""

from __future__ import annotations

import numpy as np

from opfit.analysis.bounds import bounds
from opfit.analysis.work import macs
from opfit.ir.graph import FLOATS, Node, Value

_FACT = "finite"
_MAX_EXPONENT = 88
_RESTRICTED = ("Acos", "Acosh", "Asin", "Atanh", "Cosh", "Sinh", "Tan", "ReduceLogSum")


def is_finite(value: Value) -> bool:
    """True unless an operator on the way leaves its domain, as one guarded by a Where may.

    Inputs count as finite. So does what a layer with weights makes: one infinity there would
    spread to its whole output, and the model would mean nothing.
    """
    pending = [value]
    while pending:
        current = pending[-1]
        node = current.producer
        if _FACT in current.facts:
            pending.pop()
        elif current.dtype not in FLOATS or current.constant or node is None or macs(node):
            is_data = current.constant and current.dtype in FLOATS
            current.facts[_FACT] = not is_data or bool(np.isfinite(current.data).all())
        elif not _stays_in_domain(node):
            current.facts[_FACT] = False
        elif unknown := [x for x in node.operands if _FACT not in x.facts]:
            pending += unknown
        else:
            current.facts[_FACT] = all(x.facts[_FACT] for x in node.operands)
    return bool(value.facts[_FACT])


def _stays_in_domain(node: Node) -> bool:
    match node.op:
        case "Div" | "Reciprocal" | "Mod":
            divisor = node.operands[-1]
            if divisor.constant:
                return bool(divisor.data.all())
            return bounds(divisor).low > 0 or bounds(divisor).high < 0
        case "Log":
            return bounds(node.x).low > 0
        case "Sqrt":
            return bounds(node.x).low >= 0
        case "Exp":
            return bounds(node.x).high < _MAX_EXPONENT
        case "Pow":
            exponent = node.operands[1].scalar
            is_polynomial = exponent is not None and exponent >= 0 and exponent % 1 == 0
            return is_polynomial or bounds(node.x).low > 0
    return node.op not in _RESTRICTED
