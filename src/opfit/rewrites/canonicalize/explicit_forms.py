"""Making explicit what exporters leave implicit."""

from __future__ import annotations

from opfit.ir import params
from opfit.ir.graph import Node, Value
from opfit.ir.opsets import FLATTENS, SOFTMAXES
from opfit.ir.schemas import POOLS
from opfit.ir.views import view_of
from opfit.rewrites.base import Replacement, Rewriter, require, rewrite


@rewrite(
    POOLS,
    "Conv",
    "ConvTranspose",
    phase="canonicalize",
    exactness="exact",
    examples=[
        'x[1,2,5,6] #w[3,2,2,3] | y = Conv<auto_pad="SAME_LOWER", strides=[2,1]>(x, w)',
        "x[1,2,3,3] #w[2,3,3,3] | y = ConvTranspose<output_shape=[6,6], strides=[2,2]>(x, w)",
        "x[1,1,4,4] | y = MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>(x)",
    ],
)
def explicit_window(b: Rewriter, node: Node) -> Replacement:
    """Kernel and padding are written out, and `ceil_mode` goes where it adds no window."""
    window = params.window(node)
    axes = list(zip(node.x.shape[2:], window.strides, window.spans, strict=True))
    padded = [n + sum(window.pads[i :: len(axes)]) for i, (n, _, _) in enumerate(axes)]
    floors = tuple((n - span) // stride + 1 for n, (_, stride, span) in zip(padded, axes))
    idle_ceil = node.get("ceil_mode") and floors == node.y.shape[2:]
    implicit = not node["kernel_shape"] or node["auto_pad"] != "NOTSET" or node.get("output_shape")
    require(implicit or idle_ceil, "it is explicit already")
    changes = {"auto_pad": None, "ceil_mode": None if idle_ceil else node.attrs.get("ceil_mode")}
    if node.op == "ConvTranspose":
        full = [s * (n - 1) + span for n, s, span in axes]
        cropped = [n - sum(window.pads[i :: len(axes)]) for i, n in enumerate(full)]
        extra = [wanted - n for wanted, n in zip(node.y.shape[2:], cropped)]
        changes |= {"output_shape": None, "output_padding": extra if any(extra) else None}
    return b.like(node, *node.inputs, **window.attributes(), **changes)


@rewrite(
    "AveragePool",
    "MaxPool",
    phase="canonicalize",
    examples=["x[1,2,2,8] | y = AveragePool<kernel_shape=[3,2], strides=[3,2]>(x)"],
)
def trim_window(b: Rewriter, node: Node) -> Replacement:
    """A pool's window that is larger than its padded input is cut down to it."""
    window = params.window(node)
    count = len(window.kernel)
    room = [size + sum(window.pads[axis::count]) for axis, size in enumerate(node.x.shape[2:])]
    kernel = tuple(
        min(k, (n - 1) // d + 1) for k, n, d in zip(window.kernel, room, window.dilations)
    )
    require(kernel != window.kernel, "the window has room")
    return b.like(node, node.x, kernel_shape=kernel)


@rewrite(
    "Mul",
    phase="canonicalize",
    exactness="exact",
    examples=["x[2,3] r[2,1] #c[3] | n = Mul(x, r) y = Mul(c, n)"],
)
def weight_last(b: Rewriter, node: Node) -> Value:
    """The weight of a decomposed normalization goes second, where compilers look for it."""
    weight, x = node.operands
    require(weight.constant and weight.size > 1 and x.made_by("Mul"), "it is no such weight")
    return b.mul(x, weight)


@rewrite(
    "Reshape",
    phase="canonicalize",
    exactness="exact",
    examples=["x[2,3,4] | y = Reshape<shape=[-1,4], allowzero=1>(x)"],
)
def explicit_shape(b: Rewriter, node: Node) -> Value:
    """A Reshape of a tensor that is not empty needs no `allowzero`."""
    require(node["allowzero"] and view_of(node), "it has no allowzero to drop")
    return b.op("Reshape", node.x, shape=node.y.shape)


@rewrite(
    SOFTMAXES,
    phase="canonicalize",
    exactness="exact",
    dynamic=True,
    examples=[f"x[2,3,4] | y = Softmax<axis=1, {FLATTENS}=1>(x)"],
)
def explicit_flattening(b: Rewriter, node: Node) -> Value:
    """Before opset 13, a softmax first flattens its axis and all the later ones."""
    require(FLATTENS in node.attrs, "it runs over one axis")
    y = b.op(node.op, b.op("Flatten", node.x, axis=node["axis"]), axis=1)
    return (
        b.reshape(y, node.x.shape) if node.x.static else b.op("Reshape", y, b.op("Shape", node.x))
    )
