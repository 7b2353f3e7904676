"""Identities between graphs. None of them knows any target."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from opfit.rewrites.base import Declined, Rewrite, require, rewrite

__all__ = ["Declined", "Rewrite", "catalogue", "require", "rewrite"]

# Of two chains that cost the same, the search takes the one from the earlier family.
FAMILIES = (
    *(
        "tidying",
        "raising",
        "masks",
        "widening",
        "fusions",
        "layout",
        "products",
        "narrowing",
        "images",
    ),
    *(
        "convolutions",
        "upsampling",
        "pooling",
        "resizing",
        "normalizations",
        "reductions",
        "activations",
    ),
    *(
        "arithmetic",
        "functions",
        "slicing",
        "indexing",
        "addressing",
        "sampling",
        "recurrent",
        "quantized",
    ),
    *("logic", "definitions"),
    *("fused_layers", "fused_attention", "fused_decoding", "fused_quantized"),
)


@cache
def catalogue() -> tuple[Rewrite, ...]:
    """Every built-in rewrite, family by family."""
    modules = [import_module(f"{__name__}.{family}") for family in FAMILIES]
    found = (item for module in modules for item in vars(module).values())
    return tuple(dict.fromkeys(item for item in found if isinstance(item, Rewrite)))
