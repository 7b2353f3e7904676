"""Single nodes for idioms, and the names of the other edits that span whole regions."""

from __future__ import annotations

import numpy as np

from opfit.analysis.idioms import Idiom
from opfit.ir.graph import Value
from opfit.rewrites.base import Rewriter, region_rewrite

RAISE_IDIOMS = region_rewrite(
    "raise-idioms", "Spelled-out LayerNorm, RMSNorm, L2 norm, GELU and HardSwish become one node."
)
SPLIT_PROJECTIONS = region_rewrite(
    "split-projections", "A layer whose output is only cut up becomes one layer for each part."
)
LAY_OUT_VIEWS = region_rewrite(
    "lay-out-views",
    "Reshapes and Transposes are merged, cancelled, or split into lower ranks.",
    "exact",
)


def raised(b: Rewriter, idiom: Idiom, x: Value) -> Value | None:
    """The idiom as one node on `x`, if ONNX has such a node."""
    if not x.static:
        return None
    axes = idiom.details.get("axes", ())
    match idiom.name:
        case "Gelu":
            return b.op("Gelu", x)
        case "GeluTanh":
            return b.op("Gelu", x, approximate="tanh")
        case "HardSwish":
            return b.op("HardSwish", x)
        case "L2Norm" if len(axes) == 1:
            return b.op("LpNormalization", x, axis=axes[0])
        case "LayerNorm" | "RMSNorm" if axes and axes == tuple(range(axes[0], x.rank)):
            ones = np.ones(x.shape[axes[0] :], x.dtype)
            epsilon = idiom.details["epsilon"]
            return b.op(f"{idiom.name}alization", x, ones, axis=-len(axes), epsilon=epsilon)
    return None
