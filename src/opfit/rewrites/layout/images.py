"""Bringing operators on [N, C, ...] tensors to one image: two spatial axes and a batch of one."""

from __future__ import annotations

from typing import Any

from opfit.ir import params
from opfit.ir.graph import Node, Value
from opfit.ir.schemas import GLOBAL_POOLS, POOLS
from opfit.rewrites.base import Rewriter, require, require_copies, require_table, rewrite

_CONVS = frozenset({"Conv", "ConvTranspose"})
_SHAPELESS = GLOBAL_POOLS | {"InstanceNormalization", "BatchNormalization", "LRN"}
"""Operators for which the spatial axes are just a set of cells."""
_PER_CHANNEL = POOLS | GLOBAL_POOLS | {"InstanceNormalization", "DepthToSpace"}


@rewrite(
    _CONVS | POOLS | _SHAPELESS,
    exactness="exact",
    examples=[
        "x[1,2,9] #w[3,2,3] #c[3] | y = Conv<pads=[1,2], strides=[2], dilations=[2]>(x, w, c)",
        "x[1,2,4] #w[2,3,3] | y = ConvTranspose<strides=[2], output_padding=[1]>(x, w)",
        "x[1,2,9] | y = MaxPool<kernel_shape=[2]>(x)",
        "x[1,2,3,4,5] | y = GlobalMaxPool(x)",
    ],
)
def lift_to_2d(b: Rewriter, node: Node) -> Value:
    """A 1-D operator is a 2-D one of height 1; a global one takes any rank as an image."""
    x = node.x
    require(len(node.outputs) == 1, "it has more outputs")
    if node.op in _SHAPELESS:
        require(x.rank != 4 and x.rank >= 2, "it is 2-D")
        image = b.reshape(x, (*x.shape[:2], -1, x.shape[-1] if x.rank > 2 else 1))
        return b.reshape(b.like(node, image, *node.inputs[1:])[0], node.y.shape)
    require(x.rank == 3, "it is not 1-D")
    window = params.window(node)
    lifted = params.Window(
        (1, *window.kernel),
        (1, *window.strides),
        (1, *window.dilations),
        (0, window.pads[0], 0, window.pads[1]),
    )
    changes: dict[str, Any] = lifted.attributes()
    if node.get("output_padding"):
        changes["output_padding"] = (0, *node["output_padding"])
    inputs = [b.reshape(v, (*v.shape[:2], 1, -1)) if v.rank == 3 else v for v in node.operands]
    return b.reshape(b.like(node, *inputs, **changes)[0], node.y.shape)


@rewrite(
    _CONVS | _PER_CHANNEL,
    exactness="exact",
    examples=[
        "x[3,2,4,4] #w[4,1,3,3] #c[4] | y = Conv<group=2>(x, w, c)",
        "x[3,2,4,4] #s[2] | y = InstanceNormalization(x, s, s)",
    ],
)
def batch_into_channels(b: Rewriter, node: Node) -> Value:
    """A batch is one sample with more channels, and for a convolution more groups."""
    x, *parameters = node.operands
    batch = x.shape[0]
    require(batch > 1 and len(node.outputs) == 1, "it has no batch")
    require(node.op != "DepthToSpace" or node["mode"] == "CRD", "it mixes distant channels")
    require_table(batch * sum(value.size for value in parameters))
    tiled = [b.op("Tile", v, repeats=(batch, *[1] * (v.rank - 1))) for v in parameters]
    groups = {"group": batch * node["group"]} if node.op in _CONVS else {}
    (y,) = b.like(node, b.reshape(x, (1, -1, *x.shape[2:])), *tiled, **groups)
    return b.reshape(y, node.y.shape)


@rewrite(
    _CONVS | {"GridSample", "LRN"},
    exactness="exact",
    examples=[
        "x[3,2,4,4] #w[4,2,3,3] | y = Conv(x, w)",
        "x[2,2,4,4] g[2,3,3,2] | y = GridSample(x, g)",
    ],
)
def sample_by_sample(b: Rewriter, node: Node) -> Value:
    """A batch is one branch for each sample."""
    batch = node.x.shape[0]
    require(batch > 1, "it has no batch")
    require_copies(batch)
    batched = 2 if node.op == "GridSample" else 1
    samples = [
        b.like(
            node,
            *(b.slice(x, 0, i, i + 1) for x in node.operands[:batched]),
            *node.inputs[batched:],
        )[0]
        for i in range(batch)
    ]
    return b.concat(samples, 0)
