"""Making a model take raw camera frames, by putting the image options in front of its nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from opfit.errors import OpfitError, suggest
from opfit.formats.onnx.load import Model
from opfit.formats.onnx.shape_arithmetic import mark_shape_arithmetic
from opfit.formats.preprocessing import Preprocessing
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT32, FLOATS, INT64, Graph, Node, Origin, Value
from opfit.samples.images import (
    ImageOptions,
    Layout,
    in_codes,
    layout_of,
    preprocessing_for,
    require_room,
)

INPUT_FORMATS = ("uint8-nhwc",)
UINT8 = np.dtype("uint8")
_Size = TypeVar("_Size")


class Frames:
    """The inputs that are to take frames: those in colour, or else the only grey one."""

    def __init__(
        self, name: str, declared: Mapping[str, Value], options: ImageOptions | None
    ) -> None:
        if name not in INPUT_FORMATS:
            raise OpfitError(f"There is no input format {name!r}.", suggest(name, INPUT_FORMATS))
        self._options = options = options or ImageOptions()
        images = {
            name: layout
            for name, x in declared.items()
            if (x.dtype in FLOATS or x.dtype.kind in "iu")
            and (layout := layout_of(x.dims or (), options))
        }
        coloured = {k: layout for k, layout in images.items() if is_in_colour(declared[k], options)}
        if not coloured and len(images) != 1:
            raise OpfitError(
                f"{'More than one' if images else 'No'} input has the shape of an image.",
                "Give --layout if its channels are open, or leave out --input-format.",
            )
        self._layouts: dict[str, Layout] = coloured or images
        first = (name for name, layout in self._layouts.items() if layout == "nchw")
        self._channels_first = {name: _channels(declared[name], "nchw") for name in first}

    def declared(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        """The inputs as they will be."""
        frames = {name: _frame(inputs[name], layout) for name, layout in self._layouts.items()}
        return {**inputs, **frames}

    def own_shapes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Sequence[int]]:
        """The shapes of the model's own inputs. A frame's may be given in either order."""
        own = dict(shapes)
        for name, count in self._channels_first.items():
            if len(shape := own.get(name, ())) > 2 and shape[-1] == count != shape[-3]:
                own[name] = _moved(shape, -1, -3)
        return own

    def taken_by(self, model: Model) -> Model:
        graph, new, found = model.graph, dict[Value, Value](), {}
        inputs = self.declared(graph.inputs)
        for name, layout in self._layouts.items():
            x, b = graph.inputs[name], Builder()
            b.origin = Origin((f"{name}/preprocessing",))
            options = for_input(graph, x, self._options)
            found[name] = steps = preprocessing_for(x.dtype, _channels(x, layout), layout, options)
            black_and_white = np.repeat([[0], [255]], len(steps.channels), 1)
            require_room(steps, black_and_white, f"The pixels for {name!r}")
            if reader := _dequantizer(graph, x):
                new[reader.y] = _dequantized(b, inputs[name], steps, reader)
            else:
                new[x] = _rounded(b, _computed(b, inputs[name], steps), steps)

        def keep(old: Node, node: Node) -> Sequence[Value] | None:
            node.written_as = old.written_as
            return [new[old.y]] if old.y in new else None

        framed = Graph(inputs, rebuild(graph, keep, new).outputs, graph.domains)
        mark_shape_arithmetic(framed)
        return replace(model, graph=framed, preprocessing=found)


def is_in_colour(x: Value, options: ImageOptions) -> bool:
    layout = layout_of(x.dims or (), options)
    return layout is not None and _channels(x, layout) > 1


def for_input(graph: Graph, x: Value, options: ImageOptions) -> ImageOptions:
    """The options in terms of the input's own type."""
    if reader := _dequantizer(graph, x):
        zero_point = int(given.data.item()) if (given := reader.input(2)) else 0
        return in_codes(options, x.dtype, reader.operands[1].data.item(), zero_point)
    return options


def _dequantizer(graph: Graph, x: Value) -> Node | None:
    """The one reader of a quantized input."""
    reader = graph.sole_consumer(x)
    if reader is None or reader.op != "DequantizeLinear" or x.dtype.kind not in "iu":
        return None
    has_one_scale = reader.operands[1].scalar and reader.operands[-1].scalar is not None
    return reader if has_one_scale and reader.y.dtype == FLOAT32 else None


def _channels(x: Value, layout: Layout) -> int:
    size = (x.dims or ())[-1 if layout == "nhwc" else -3]
    return size if isinstance(size, int) else 3


def _frame(x: Value, layout: Layout) -> Value:
    dims = list(x.dims or ())
    dims = dims if layout == "nhwc" else _moved(dims, -3, -1)
    return Value(UINT8, [*dims[:-1], _channels(x, layout)], x.name)


def _moved(sizes: Sequence[_Size], source: int, destination: int) -> list[_Size]:
    moved = list(sizes)
    moved.insert(destination % len(sizes), moved.pop(source))
    return moved


def _arranged(b: Builder, x: Value, steps: Preprocessing) -> Value:
    if steps.channels_first:
        x = b.op("Transpose", x, perm=_moved(range(x.rank), -1, -3))
    if list(steps.channels) != sorted(steps.channels):
        axis = x.rank - (3 if steps.channels_first else 1)
        x = b.op("Gather", x, np.array(steps.channels, INT64), axis=axis)
    return x


def _computed(b: Builder, frame: Value, steps: Preprocessing) -> Value:
    """As a model would spell it out. A pass folds both alike."""
    is_plain = not steps.mean.any() and (steps.scale == 1).all()
    if is_plain and steps.dtype == UINT8:
        return _arranged(b, frame, steps)
    x = _arranged(b, b.cast(frame, FLOAT32), steps)
    shape = (-1, 1, 1) if steps.channels_first else (-1,)
    x = b.sub(x, steps.mean.reshape(shape)) if steps.mean.any() else x
    return b.mul(x, steps.scale.reshape(shape)) if (steps.scale != 1).any() else x


def _rounded(b: Builder, x: Value, steps: Preprocessing) -> Value:
    if steps.dtype.kind in "iu" and x.dtype != steps.dtype:
        limits = np.iinfo(steps.dtype)
        x = b.clip(b.op("Round", x), float(limits.min), float(limits.max))
    return b.cast(x, steps.dtype)


def _dequantized(b: Builder, frame: Value, steps: Preprocessing, reader: Node) -> Value:
    """What `reader` gives for the codes of a frame."""
    scale, zero = reader.operands[1], reader.input(2) or b.constant(0, steps.dtype)
    least = np.iinfo(steps.dtype).min
    if steps.dtype.itemsize == 1 and (steps.mean == -least).all() and (steps.scale == 1).all():
        # The pixels are the codes, in the other signedness at most.
        x = b.op("DequantizeLinear", frame, scale, b.constant(int(zero.data.item()) - least, UINT8))
        if (arranged := _arranged(b, x, steps)) is x:
            return x
    else:
        mean = steps.mean + zero.data.item() / steps.scale
        real = replace(steps, dtype=FLOAT32, mean=mean, scale=steps.scale * scale.data.item())
        arranged = _computed(b, frame, real)
    return b.op("DequantizeLinear", b.op("QuantizeLinear", arranged, scale, zero), scale, zero)
