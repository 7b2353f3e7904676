"""The options about a model's inputs, for the API and back as a command line."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from opfit.api.loading import Pinning
from opfit.errors import OpfitError
from opfit.samples.images import ImageOptions


def pinning(options: Namespace, several: bool = False) -> Pinning:
    """Only `fit` takes `several` sizes. The other commands look at the largest."""
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for name, shape in options.shape:
        shapes.setdefault(name, []).append(shape)
    dims = _by_name("--dim", options.dim)
    largest = {name: max(each, key=math.prod) for name, each in shapes.items()}
    varying: dict[str, Any] = {k: each for k, each in shapes.items() if len(set(each)) > 1}
    return Pinning(
        shapes=largest | varying if several else largest,
        dims=dims if several else {k: max(x) if type(x) is tuple else x for k, x in dims.items()},
        values=_by_name("--value", options.value),
        inputs=options.inputs,
        images=images(options),
        input_format=options.input_format,
        signature=options.signature,
    )


def decoding(options: Namespace) -> dict[str, Any]:
    """The options for a language model that this command has."""
    names = ("context", "prefill", "tokenizer")
    return {name: getattr(options, name) for name in names if hasattr(options, name)}


def states(options: Namespace) -> dict[str, str] | None:
    """None leaves it to detection."""
    if None in options.state and any(options.state):
        raise OpfitError("--state none contradicts the other --state.", "Leave one of them out.")
    return _by_name("--state", filter(None, options.state)) if options.state else None


def images(options: Namespace, base: ImageOptions | None = None) -> ImageOptions | None:
    """`base` with the options that were given."""
    every = {field.name: getattr(options, field.name) for field in fields(ImageOptions)}
    given = {name: value for name, value in every.items() if value is not None}
    return replace(base or ImageOptions(), **given) if given else base


def _by_name(flag: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            both = " and ".join(_spelled(each) for each in (found[name], value))
            raise OpfitError(f"{flag} gives {name!r} twice: {both}.", "Give one of them.")
    return found


def repeated(options: Namespace) -> list[str]:
    """The options that the next command on this model needs too."""
    names = ["precision", "device", "deny", "shape", "dim", "value", "inputs"]
    names += ["input_format", "signature", "context", "prefill"]
    words = []
    for name in (*names, *(field.name for field in fields(ImageOptions))):
        given, flag = getattr(options, name, None), f"--{name.replace('_', '-')}"
        for each in given if isinstance(given, list) else filter(None, [given]):
            is_named = name in ("shape", "dim", "value")
            words += [flag, f"{each[0]}={_spelled(each[1])}" if is_named else _spelled(each)]
    pairs = ("=".join(pair) if pair else "none" for pair in options.state)
    return words + [word for pair in pairs for word in ("--state", pair)]


def _spelled(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
