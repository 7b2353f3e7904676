"""Running the original and the stages on equal terms, with one session alive at a time."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from opfit.formats.onnx.reader import standard_opset
from opfit.formats.onnx.save import save
from opfit.formats.onnx.source import Source, open_model
from opfit.ir.graph import Graph
from opfit.ir.schemas import OPSET, RANDOM, attribute_types
from opfit.ir.serialize import lowest_opset, to_proto
from opfit.runtime.custom_ops import CustomOps
from opfit.runtime.originals import Original, Preprocessed, Runs
from opfit.session import RunError, Session

Tensors: TypeAlias = dict[str, Any]
Runnable: TypeAlias = Original | Source | Path | Graph
"""The user's model, a file that opfit wrote, read or not, or a graph that has not been written."""


class Runner:
    """Starts sessions in which random operators have seeds and unknown ones have stand-ins."""

    def __init__(self, graph: Graph) -> None:
        self.custom_ops = CustomOps(graph)
        self.is_random = any(node.op in RANDOM for node in graph.walk())

    @contextmanager
    def session(self, model: Runnable, wanted: Collection[str] = ()) -> Iterator[Runs]:
        """Those of the `wanted` tensors that an ONNX model computes become outputs too."""
        if isinstance(model, Original):
            with self._original(model, wanted) as session:
                yield Preprocessed(session, model) if model.model.preprocessing else session
            return
        with _opened(model) as source:
            graph = source.proto.graph
            if inner := set(wanted).difference(entry.name for entry in graph.output):
                made = (name for node in graph.node for name in node.output if name in inner)
                graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
            if self.is_random:
                _seed(source.proto)
            self.custom_ops.cut(source.proto.graph)
            with closing(session_of(source)) as opened:
                yield opened

    def _original(
        self, original: Original, wanted: Collection[str]
    ) -> AbstractContextManager[Runs]:
        if isinstance(source := original.model.source, Source):
            return self.session(source, wanted)
        from opfit.runtime.tflite_original import TfliteSession  # Late: ONNX needs none of it.

        return closing(TfliteSession(source, original.opened, self.custom_ops))

    def run(
        self,
        stages: Sequence[Runnable],
        feeds: Sequence[Mapping[str, Any]],
        wanted: Collection[str],
        first: Tensors | None = None,
    ) -> list[Tensors]:
        """The wanted tensors for each feed, from stages that are tied by name.

        `first` is given all that the stages make of the first feed.
        """
        last_read = {
            name: index for index, stage in enumerate(stages[1:], 1) for name in _reads(stage)
        }
        known = [dict(feed) for feed in feeds]
        for index, stage in enumerate(stages):
            with self.session(stage, wanted) as session:
                spent = [n for n in session.input_names if last_read.get(n, 0) == index]
                for tensors in known:
                    tensors.update(made := session.run(tensors))
                    if first is not None and tensors is known[0]:
                        first.update(made)
                    for name in spent:
                        if name not in wanted:
                            del tensors[name]

        if missing := [name for name in wanted if known and name not in known[0]]:
            raise RunError(LookupError(f"no stage gives {missing[0]!r}"))
        return [{name: tensors[name] for name in wanted} for tensors in known]

    @contextmanager
    def chain(
        self, stages: Sequence[Runnable], wanted: Collection[str]
    ) -> Iterator[Callable[[Mapping[str, Any]], Tensors]]:
        """A function that runs all the stages on one feed, for streaming with state."""
        with ExitStack() as stack:
            sessions = [stack.enter_context(self.session(stage, wanted)) for stage in stages]

            def run(feed: Mapping[str, Any]) -> Tensors:
                tensors = dict(feed)
                for session in sessions:
                    tensors |= session.run(tensors)
                return {name: tensors[name] for name in wanted}

            yield run


def session_of(model: Source | Graph) -> Session:
    """A file's weights are mapped from where they lie. A graph must be under 2 GB."""
    if isinstance(model, Graph):
        return Session(to_proto(model, lowest_opset(model)).SerializeToString())
    return Session(model.proto.SerializeToString(), model.data_folder)


def _reads(stage: Runnable) -> Collection[str]:
    if isinstance(stage, Path):
        stage = open_model(stage)
    if isinstance(stage, Source):
        return [x.name for x in stage.proto.graph.input]
    return stage.inputs if isinstance(stage, Graph) else stage.model.graph.inputs


@contextmanager
def _opened(model: Source | Path | Graph) -> Iterator[Source]:
    """A copy to edit, with its weights left in a file, from which onnxruntime maps them."""
    if isinstance(model, Graph):
        with tempfile.TemporaryDirectory(prefix="opfit-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            save(model, path, lowest_opset(model))
            yield open_model(path)
    elif isinstance(model, Path):
        yield open_model(model)
    else:
        yield _past_links(replace(model, proto=_mended(model.proto)))


def _mended(original: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without what computes nothing but can stop onnxruntime: annotations and node names."""
    proto = onnx.ModelProto()
    proto.CopyFrom(original)
    for holder in _node_holders(proto):
        holder.ClearField("value_info")
        names = [node.name for node in holder.node if node.name]
        if len(set(names)) < len(names):
            for index, node in enumerate(holder.node):
                node.name += f"#{index}"
    for entry in proto.graph.output:
        if entry.type.HasField("tensor_type"):
            entry.type.tensor_type.ClearField("shape")
    return proto


def _past_links(source: Source) -> Source:
    """Name the weights' real files: onnxruntime follows no link, and a download cache has many."""
    if not (source.path and source.data_folder and source.path.is_symlink()):
        return source
    graphs = [h for h in _node_holders(source.proto) if isinstance(h, onnx.GraphProto)]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += (a.t for graph in graphs for node in graph.node for a in node.attribute)
    locations = [e for tensor in tensors for e in tensor.external_data if e.key == "location"]
    real = {name: (source.data_folder / name).resolve() for name in {e.value for e in locations}}
    model = source.path.resolve()
    home = Path(os.path.commonpath([path.parent for path in (model, *real.values())]))
    for entry in locations:
        entry.value = real[entry.value].relative_to(home).as_posix()
    return replace(source, path=home / model.name)


def _seed(proto: onnx.ModelProto) -> None:
    """One seed for all: the same runs in the same order then draw the same numbers on each side."""
    opset = standard_opset(proto.opset_import, OPSET)
    for holder in _node_holders(proto):
        for node in holder.node:
            takes_seed = node.op_type in RANDOM and "seed" in attribute_types(node.op_type, opset)
            if takes_seed and all(given.name != "seed" for given in node.attribute):
                seed = 1 if node.op_type == "Dropout" else 1.0
                node.attribute.append(onnx.helper.make_attribute("seed", seed))


def _node_holders(proto: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    holders: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    for holder in holders:
        yield holder
        holders += (a.g for node in holder.node for a in node.attribute if a.type == a.GRAPH)
