"""Reading the properties that `vocabulary` names off a node, the same way at every opset."""

from __future__ import annotations

from functools import partial

from opfit.targets.properties import arithmetic, axes, quantization, tensors, windows
from opfit.targets.properties.reading import READERS, Reader, attribute
from opfit.targets.vocabulary import ATTRIBUTES

__all__ = ["PROPERTIES", "arithmetic", "axes", "quantization", "tensors", "windows"]

PROPERTIES: dict[str, Reader] = {
    **{name: partial(attribute, name=name) for name in ATTRIBUTES},
    **READERS,
}
