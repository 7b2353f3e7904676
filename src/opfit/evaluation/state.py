"""Outputs that feed an input on the next step, and running a model with them fed back."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import TypeAlias

from opfit.errors import OpfitError, suggest
from opfit.ir.graph import FLOATS, Array, Graph, Value

Tensors: TypeAlias = Mapping[str, Array]
States: TypeAlias = Mapping[str, str]
"""For each output that is state, the input that it feeds."""

NEW_ROWS = ".new"
"""Ends the name of an output that is appended to a cache, and so does not replace it."""
_STATE_NAME = re.compile(r"(?<!hidden_)states|state(?![a-z])|cache|carry|^past|^prev")
_CELL_NAME = re.compile(r"(init(ial)?)?(h|c|hx|cx|hidden|cell)\d*")
_NEXT_NAME = re.compile(r"next|new|present")
_DIRECTION_WORDS = re.compile(
    r"next|new|present|out(put)?s?|prev|past|(?<![a-z])in(put)?s?(?![a-z])|[\W_]"
)


def find_states(graph: Graph, given: States | None) -> States:
    """As the user names them, where `*` is a wildcard, or else by names and shapes."""
    if given is not None:
        return dict(pair for pattern in given.items() for pair in _matching(graph, *pattern))
    inputs = {n: x for n, x in graph.inputs.items() if x.dtype in FLOATS and x.static}
    pairs = [
        (_likeness(output, name), output, name)
        for name, x in inputs.items()
        for output, y in graph.outputs.items()
        if _agree(x, y)
        and not output.endswith(NEW_ROWS)
        and _are_named_as_state(output.lower(), name.lower())
    ]
    found: dict[str, str] = {}
    for _, output, name in sorted(pairs, key=lambda pair: -pair[0]):
        if output not in found and name not in found.values():
            found[output] = name
    # A model that has no other input is a function of what is merely called its state.
    return found if len(found) < len(graph.inputs) else {}


def possible_states(inputs: Collection[str], given: States | None) -> list[str]:
    """The inputs that may turn out to be state, as far as their names tell."""
    if given is not None:
        patterns = [_wildcard(name) for name in given.values()]
        return [name for name in inputs if any(each.fullmatch(name) for each in patterns)]
    found = [
        name
        for name in inputs
        if _STATE_NAME.search(name.lower())
        or _CELL_NAME.fullmatch(_DIRECTION_WORDS.sub("", name.lower()))
    ]
    return found if len(found) < len(inputs) else []


def feed_back(
    run: Callable[[Tensors], Tensors], samples: Iterable[Tensors], states: States
) -> Iterator[tuple[Tensors, Tensors]]:
    """Each step's inputs and outputs. Only the first sample's own state is used."""
    carried: dict[str, Array] = {}
    for sample in samples:
        outputs = run(feeds := {**sample, **carried})
        carried = {name: outputs[output] for output, name in states.items()}
        yield feeds, outputs


def _are_named_as_state(output: str, name: str) -> bool:
    """Any output may carry `state`, but only a namesake `h0`, and only `next_x` an `x`."""
    given, fed = (_DIRECTION_WORDS.sub("", each) for each in (output, name))
    if cell := _CELL_NAME.fullmatch(fed):
        return given.removeprefix("final").startswith(cell[3][0])
    return bool(_STATE_NAME.search(name) or (fed and fed == given and _NEXT_NAME.search(output)))


def _likeness(output: str, name: str) -> float:
    first, second = (_DIRECTION_WORDS.sub("", each.lower()) for each in (output, name))
    return SequenceMatcher(None, first, second).ratio()


def _agree(x: Value, y: Value) -> bool:
    return (x.dtype, x.dims) == (y.dtype, y.dims)


def _wildcard(text: str) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, text.split("*"))), re.DOTALL)


def _matching(graph: Graph, output: str, name: str) -> Iterator[tuple[str, str]]:
    pattern = _wildcard(output)
    matches = [match for each in graph.outputs if (match := pattern.fullmatch(each))]
    if not matches:
        raise OpfitError(f"The model has no output {output!r}.", suggest(output, graph.outputs))
    for match in matches:
        pieces = name.split("*")
        fed = "".join(a + b for a, b in zip(pieces, (*match.groups()[: len(pieces) - 1], "")))
        if fed not in graph.inputs:
            raise OpfitError(f"The model has no input {fed!r}.", suggest(fed, graph.inputs))
        x, y = graph.inputs[fed], graph.outputs[match[0]]
        if x.static and not _agree(x, y):
            given, wanted = (f"{value.dtype}{list(value.dims or ())}" for value in (y, x))
            raise OpfitError(
                f"Output {match[0]!r} is {given}, so it cannot feed input {fed!r}, a {wanted}.",
                "Give --state OUT=IN for tensors of one type and shape.",
            )
        yield match[0], fed
