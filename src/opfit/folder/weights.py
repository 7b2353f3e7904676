"""One file for the weights of several models, in which equal ones are stored once."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from opfit.formats.onnx import wire
from opfit.formats.onnx.save import PAGE
from opfit.formats.onnx.source import open_model

NAME = "weights.bin"
_BLOCK = 2**22


def share_weights(models: Sequence[Path], folder: Path) -> None:
    """Move the models' large tensors into one file in `folder`, which lies beside each or below."""
    shared, offsets, protos, homes = folder / NAME, dict[bytes, int](), {}, set[Path]()
    with shared.open("wb") as out:
        for path in models:
            protos[path] = proto = open_model(path).proto
            for tensor in (t for t in proto.graph.initializer if t.external_data):
                place = {entry.key: entry.value for entry in tensor.external_data}
                homes.add(home := path.parent / place["location"])
                extent = int(place["offset"]), int(place["length"])
                with home.open("rb") as file:
                    digest = hashlib.sha256()
                    for block in _blocks(file, *extent):
                        digest.update(block)
                    if (key := digest.digest()) not in offsets:
                        out.write(bytes(-out.tell() % PAGE))  # Aligned data can be mapped.
                        offsets[key] = out.tell()
                        out.writelines(_blocks(file, *extent))
                location = shared.relative_to(path.parent).as_posix()
                tensor.ClearField("external_data")
                tensor.MergeFrom(wire.external_reference(location, offsets[key], extent[1]))
    for unused in homes if offsets else [shared]:
        unused.unlink()
    for path, proto in protos.items():
        path.write_bytes(proto.SerializeToString())


def _blocks(file: IO[bytes], offset: int, length: int) -> Iterator[bytes]:
    file.seek(offset)
    for done in range(0, length, _BLOCK):
        yield file.read(min(_BLOCK, length - done))
