"""Identities between graphs. None of them knows any target."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from opfit.rewrites.base import Declined, Rewrite, require, rewrite

__all__ = ["Declined", "Rewrite", "catalogue", "require", "rewrite"]

_FAMILIES = {
    "canonicalize": "no_ops explicit_forms",
    "fuse": "layers",
    "layout": "propagation slice_hoisting images",
    "decompose": "matmul convolutions conv_transpose pooling resize normalizations reductions "
    "activations arithmetic transcendental slicing indexing dynamic_indexing scatters grid_sample "
    "sampling spectral recurrent control_flow classical_ml quantized logic tiling "
    "onnx_functions",
    "decompose.contrib": "layers attention group_query_attention quantized",
}


@cache
def catalogue() -> tuple[Rewrite, ...]:
    """Every built-in rewrite, in the order that they are tried: by family, then by source line."""
    found: list[Rewrite] = []
    for package, families in _FAMILIES.items():
        for family in families.split():
            module = import_module(f"{__name__}.{package}.{family}")
            own = (item for item in vars(module).values() if isinstance(item, Rewrite))
            own = (item for item in own if item.build.__module__ == module.__name__)
            found += sorted(own, key=lambda item: item.build.__code__.co_firstlineno)
    return tuple(found)
