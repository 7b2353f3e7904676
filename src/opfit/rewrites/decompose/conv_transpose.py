"""ConvTranspose from plain convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from opfit.ir import params
from opfit.ir.graph import Node, Value
from opfit.rewrites.base import Rewriter, require, require_copies, rewrite
from opfit.rewrites.decompose.convolutions import padded, shifted_part, with_bias

_TRANSPOSED = [
    "x[1,2,4,3] #w[2,3,4,4] #c[3] | y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w, c)",
    "x[2,4,5] #w[4,3,6] #c[6] | y = ConvTranspose<strides=[3], pads=[2,2], group=2, "
    "output_padding=[1]>(x, w, c)",
    "x[1,2,3,3] #w[2,1,1,3] | y = ConvTranspose<strides=[2,2], group=2, pads=[0,3,0,0]>(x, w)",
]


def _interleaved(b: Rewriter, y: Value, block: Sequence[int], strides: Sequence[int]) -> Value:
    """Channels that hold a block of outputs for each cell, set out in space a stride apart."""
    count, cells = len(block), y.shape[2:]
    y = b.reshape(y, (y.shape[0], -1, *block, *cells))
    gaps = [stride - size for stride, size in zip(strides, block)]
    y = padded(b, y, (*[0] * 2 * count, *gaps, *[0] * count))
    y = b.transpose(y, (0, 1, *(a for i in range(count) for a in (2 + count + i, 2 + i))))
    return b.reshape(y, (*y.shape[:2], *(m * s for m, s in zip(cells, strides))))


@rewrite("ConvTranspose", phase="fallback", examples=_TRANSPOSED)
def transpose_conv_by_overlap(b: Rewriter, node: Node) -> Value:
    """ConvTranspose is a sum of shifted 1x1 convolutions, one for each stride of its kernel."""
    window, (x, weights), groups = params.window(node), node.operands[:2], node["group"]
    # Taps that are not next to each other cannot share a block.
    tiles = [s if d == 1 else 1 for s, d in zip(window.strides, window.dilations)]
    corners = list(itertools.product(*(range(0, k, t) for k, t in zip(window.kernel, tiles))))
    require_copies(len(corners))
    ones, terms = [1] * len(tiles), []
    for corner in corners:
        block = [min(t, k - c) for t, k, c in zip(tiles, window.kernel, corner)]
        w = b.reshape(
            shifted_part(b, weights, corner, block, ones), (groups, x.shape[1] // groups, -1)
        )
        w = b.reshape(b.transpose(w, (0, 2, 1)), (-1, w.shape[1], *ones))
        y = _interleaved(
            b, b.op("Conv", x, w, kernel_shape=ones, group=groups), block, window.strides
        )
        starts = [c * d - pad for c, d, pad in zip(corner, window.dilations, window.pads)]
        ends = [
            wanted - n - start for wanted, n, start in zip(node.y.shape[2:], y.shape[2:], starts)
        ]
        terms.append(padded(b, y, (*starts, *ends)))
    return with_bias(b, reduce(b.add, terms), node)


@rewrite("ConvTranspose", choices=lambda _: (True, False), finite_only=True, examples=_TRANSPOSED)
def transpose_conv_by_phases(b: Rewriter, node: Node, aligned: bool) -> Value:
    """ConvTranspose is a convolution that makes each phase of the stride, interleaved."""
    window, (x, weights), groups = params.window(node), node.operands[:2], node["group"]
    require(max(window.dilations) == 1, "it is dilated")
    count, strides = len(window.kernel), window.strides
    # Zeros ahead of the kernel align the start with a stride, for more work and no Slice.
    ahead = [-pad % s * aligned for pad, s in zip(window.pads, strides)]
    kernel = [math.ceil((k + z) / s) for k, z, s in zip(window.kernel, ahead, strides)]
    behind = [k * s - z - old for k, s, z, old in zip(kernel, strides, ahead, window.kernel)]
    skipped, starts = zip(*(divmod(pad + z, s) for pad, z, s in zip(window.pads, ahead, strides)))
    cells = [math.ceil((start + n) / s) for start, n, s in zip(starts, node.y.shape[2:], strides)]
    pads = [k - 1 - q for k, q in zip(kernel, skipped)]
    pads += [q + m - n for q, m, n in zip(skipped, cells, x.shape[2:])]

    split = [n for k, s in zip(kernel, strides) for n in (k, s)]
    w = padded(b, weights, (*ahead, *behind))
    w = b.reshape(w, (groups, -1, weights.shape[1], *split))
    taps, phases = range(3, 2 * count + 3, 2), range(4, 2 * count + 3, 2)
    for axis in taps:
        w = b.slice(w, axis, w.shape[axis] - 1, -w.shape[axis] - 1, -1)
    as_blocks = count == 2 and strides[0] == strides[1] > 1
    phases_first = as_blocks and groups == 1  # The order that every DepthToSpace takes.
    w = b.transpose(w, (0, *phases, 2, 1, *taps) if phases_first else (0, 2, *phases, 1, *taps))
    w = b.reshape(w, (-1, x.shape[1] // groups, *kernel))
    bias = node.input(2)
    if bias:
        bias = b.op("Expand", b.reshape(bias, (-1, 1)), shape=(bias.size, math.prod(strides)))
        bias = b.reshape(b.transpose(bias, (1, 0)) if phases_first else bias, (-1,))
    x = padded(b, x, [min(pad, 0) for pad in pads])
    attrs: dict[str, Any] = {"kernel_shape": kernel, "pads": [max(pad, 0) for pad in pads]}
    y = b.op("Conv", x, w, bias, **attrs, group=groups)
    if as_blocks:
        y = b.op("DepthToSpace", y, blocksize=strides[0], mode=None if phases_first else "CRD")
    else:
        y = _interleaved(b, y, strides, strides)
    return shifted_part(b, y, starts, node.y.shape[2:], [1] * count)
