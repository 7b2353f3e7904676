"""What a TFLite model remembers from one run to the next, as further inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from opfit.formats.tflite.source import Tensor
from opfit.ir.builder import Builder
from opfit.ir.graph import Namer, Value
from opfit.ir.shape_inference import ShapeError


class Resource(NamedTuple):
    """A resource variable, as VAR_HANDLE names it."""

    container: str
    shared_name: str


class State(NamedTuple):
    """The input and the output are counted from `initial`, so that zeros are the right start."""

    holder: Resource | Tensor
    like: Tensor
    """A tensor of its type and scale."""
    input: Value
    output_name: str
    initial: Value | None


class Variables:
    """The value of each variable, at this point of the walk."""

    def __init__(self, changing: Collection[Hashable] = ()) -> None:
        """A resource that is not among the `changing` ones is a constant."""
        self.states: list[State] = []
        self.handles: dict[Value, Resource] = {}
        self.initial: dict[Resource, Value] = {}
        self.current: dict[Hashable, Value] = {}
        self.assigned: set[Hashable] = set()
        self.changing = changing
        self._unique = Namer()

    def recall(self, b: Builder, holder: Resource | Tensor, like: Tensor, form: Value) -> Value:
        """What the last run left, in the type and shape of `form`."""
        initial = self.initial.get(holder) if isinstance(holder, Resource) else None
        initial = initial if initial and initial.data.any() else None
        name = self._unique(holder.shared_name if isinstance(holder, Resource) else holder.name)
        x = form.twin(f"{name}/state")
        self.states.append(State(holder, like, x, f"{name}/next_state", initial))
        self.current[holder] = b.add(x, initial) if initial else x
        return self.current[holder]

    def final(self, b: Builder, state: State) -> Value:
        value = self.current[state.holder]
        if (value.dtype, value.dims) != (state.input.dtype, state.input.dims):
            raise ShapeError("a variable changes its type or shape")
        return b.sub(value, state.initial) if state.initial else value
