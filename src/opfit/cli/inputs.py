"""The options about a model's inputs, for the API and back as a command line."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import fields

from opfit.api.check import Pinning
from opfit.samples.images import ImageOptions


def pinning(options: Namespace) -> Pinning:
    return Pinning(
        shapes=dict(options.shape),
        dims=dict(options.dim),
        values=dict(options.value),
        inputs=options.inputs,
        images=images(options),
    )


def images(options: Namespace) -> ImageOptions:
    given = {field.name: getattr(options, field.name) for field in fields(ImageOptions)}
    return ImageOptions(**{name: value for name, value in given.items() if value is not None})


def repeated(options: Namespace) -> list[str]:
    """The options that the next command on this model needs too."""
    names = ["precision", "deny", "shape", "dim", "value", "inputs"]
    words = []
    for name in (*names, *(field.name for field in fields(ImageOptions))):
        given = getattr(options, name)
        for each in given if isinstance(given, list) else filter(None, [given]):
            is_named = name in ("shape", "dim", "value")
            words += [f"--{name}", f"{each[0]}={_spelled(each[1])}" if is_named else _spelled(each)]
    return words


def _spelled(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
