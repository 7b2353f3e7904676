"""From a TFLite file to a graph with the same inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from opfit.errors import OpfitError, suggest
from opfit.formats.onnx.load import Model
from opfit.formats.onnx.pins import Pins, pin, require_static
from opfit.formats.tflite.foreign import DOMAIN
from opfit.formats.tflite.imported import Imported
from opfit.formats.tflite.importer import MEANINGLESS, Context, Importer
from opfit.formats.tflite.operators import register
from opfit.formats.tflite.source import (
    Operator,
    Signature,
    Subgraph,
    Tensor,
    TfliteSource,
    read_file,
)
from opfit.formats.tflite.state import Variables
from opfit.formats.tflite.weights import CONVERT_AGAIN
from opfit.ir.graph import FLOAT32, Dim, Graph, Namer, Origin, Value
from opfit.ir.serialize import COMMON_OPSET

_DEFAULT_SIGNATURE, _BATCH = "serving_default", "batch"
_DYNAMIC_RANGE = (
    "LiteRT rounds the activations of a dynamic-range layer to 8 bits as it runs. The stages keep "
    "the weights' codes, and compute in float."
)
_HYBRID = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "TRANSPOSE_CONV")


class Entry(NamedTuple):
    """A file, and the way into it."""

    source: TfliteSource
    signature: Signature


def open_entry(path: Path, name: str | None = None) -> Entry:
    """By the signature that is named, or else the default one, or else the first subgraph."""
    source = read_file(path)
    signatures = source.signatures
    if name is not None and name not in signatures:
        raise OpfitError(f"The model has no signature {name!r}.", suggest(name, signatures))
    first = (each for each in signatures.values() if each.subgraph is source.subgraphs[0])
    default = next(first, Signature(source.subgraphs[0], {}))
    return Entry(source, signatures.get(name or _DEFAULT_SIGNATURE, default))


def declared_inputs(entry: Entry, pins: Pins) -> dict[str, Value]:
    """An open batch keeps the size that the file stores, as in LiteRT, unless it is pinned."""
    pins, declared = _by_tensor_name(pins, entry.signature), {}
    for name, tensor in _named(entry.signature.subgraph.inputs).items():
        dims: list[Dim] = list(tensor.shape)
        for axis in tensor.open_axes:
            if axis == 0 and (pins.shapes or _BATCH in pins.dims):
                dims[axis] = _BATCH
            elif axis and (name in pins.shapes or tensor.shape[axis] == 1):
                dims[axis] = None
        declared[name] = Value(tensor.dtype, dims, name)
    return declared


def load(entry: Entry, pins: Pins) -> Model:
    (source, signature), subgraph = entry, entry.signature.subgraph
    if not subgraph.outputs:
        raise OpfitError("The model has no outputs.", CONVERT_AGAIN)
    inputs = pinned_inputs(entry, pins)
    require_static(inputs)
    register({op.op for each in source.subgraphs for op in each.operators})
    changing: Collection[Hashable] = ()
    while True:  # A variable is taken for a constant until an assignment to it is met.
        context = Context(source, Variables(changing))
        try:
            outputs = _outputs(context, subgraph, inputs)
        except MEANINGLESS as error:  # The importer has named the operator, where one is to blame.
            raise OpfitError(
                f"An input or output makes no sense: {error}.", CONVERT_AGAIN
            ) from None
        if context.variables.assigned.issubset(changing):
            break
        changing = {*changing, *context.variables.assigned}
    states = context.variables.states
    fed = {name: x for name, x in inputs.items() if not x.constant}
    fed |= {state.input.name: state.input for state in states}
    ends = _named(subgraph.inputs), _named(subgraph.outputs)
    return Model(
        Imported(source, subgraph, *ends, states, context.foreign),
        Graph(fed, outputs, {DOMAIN: 1} if context.foreign else {}),
        COMMON_OPSET,
        sum(len(each.operators) for each in source.subgraphs),
        {name: x.data for name, x in inputs.items() if x.constant},
        (*context.notes, *_notes(source, signature)),
        (source.version,),
        {state.output_name: state.input.name for state in states},
    )


def _named(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    unique = Namer()
    return {unique(tensor.name): tensor for tensor in dict.fromkeys(tensors)}


def _by_tensor_name(pins: Pins, signature: Signature) -> Pins:
    own = {tensor.name for tensor in signature.subgraph.inputs}
    names = {alias: name for alias, name in signature.aliases.items() if alias not in own}
    shapes, values = (
        {names.get(k, k): v for k, v in each.items()} for each in (pins.shapes, pins.values)
    )
    return replace(pins, shapes=shapes, values=values)


def pinned_inputs(entry: Entry, pins: Pins) -> dict[str, Value]:
    inputs = pin(declared_inputs(entry, pins), _by_tensor_name(pins, entry.signature))
    for x, tensor in zip(inputs.values(), _named(entry.signature.subgraph.inputs).values()):
        if x.dims and x.dims[0] == _BATCH:  # Other axes were pinned, and this one was not.
            inputs[x.name] = Value(x.dtype, (tensor.shape[0], *x.dims[1:]), x.name)
    return inputs


def _outputs(context: Context, subgraph: Subgraph, inputs: Mapping[str, Value]) -> dict[str, Value]:
    importer, b = Importer(context, subgraph), context.builder
    for name, tensor in _named(subgraph.inputs).items():
        b.origin = _origin(name, (op for op in subgraph.operators if tensor in op.inputs))
        importer.write_codes(tensor, inputs[name])
    importer.run()
    outputs = {}
    for name, tensor in _named(subgraph.outputs).items():
        b.origin = _origin(name, (op for op in subgraph.operators if tensor in op.outputs))
        outputs[name] = importer.codes(tensor)
    for state in context.variables.states:
        b.origin = Origin((state.output_name,))
        outputs[state.output_name] = context.variables.final(b, state)
    return outputs


def _origin(name: str, neighbours: Iterator[Operator]) -> Origin:
    """What converts an input or an output belongs to the operator beside it."""
    op = next((each for each in neighbours if each.outputs), None)
    return Origin((op.y.name,), op=op.op) if op else Origin((name,))


def _notes(source: TfliteSource, signature: Signature) -> list[str]:
    notes = []
    layers = (op for op in signature.subgraph.operators if op.op in _HYBRID)
    if any(op.y.dtype == FLOAT32 and any(x.quantization for x in op.operands) for op in layers):
        notes.append(_DYNAMIC_RANGE)
    if others := [name for name, each in source.signatures.items() if each is not signature]:
        listed = ", ".join(map(repr, others))
        notes.append(f"The file has other signatures, which --signature chooses: {listed}.")
    return notes
