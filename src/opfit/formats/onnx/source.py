"""Opening a model without reading its weights."""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard

import onnx
from google.protobuf.message import DecodeError

from opfit.errors import OpfitError
from opfit.formats.onnx import wire
from opfit.formats.onnx.text import parse_model

if TYPE_CHECKING:
    import onnx_ir

ModelLike: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | onnx_ir.Model"

_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer", "Fetch the real file: git lfs pull."),
    (4, b"TFL3", "a TFLite model", "Pass it to check, fit or extract."),
    (4, b"ORTM", "an ORT-format model", "Pass the .onnx file that it was made from."),
    (0, b"PK\x03\x04", "a PyTorch or other zip file", "Export it with torch.onnx.export."),
    (0, b"\x80\x02", "a pickled PyTorch file", "Export it with torch.onnx.export."),
    (0, b"\x89HDF", "a Keras or other HDF5 file", "Convert it to ONNX, for example with tf2onnx."),
    (0, b"GGUF", "a GGUF file", "Export the model to ONNX from its original weights."),
    (0, b"<!", "a web page", "Download the raw file, not the page that shows it."),
    (8, b'{"', "a safetensors file, which holds weights only", "Export the model to ONNX."),
)


class FileVersion(NamedTuple):
    """Weights are read long after the graph, so a file must be known to be the same one still."""

    path: Path
    identity: tuple[int, int, int]

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> FileVersion:
        return cls(path, (status.st_ino, status.st_size, status.st_mtime_ns))

    def require_unchanged(self) -> None:
        with suppress(FileNotFoundError):
            if self.of(self.path, self.path.stat()) == self:
                return
        raise OpfitError(
            f"{str(self.path)!r} was changed while opfit was reading it.",
            "Run again once it is complete, or on a copy.",
        )


@dataclass(frozen=True, slots=True)
class Source:
    """A model as the user gave it."""

    proto: onnx.ModelProto
    """Never changed. For a file, large tensors are external references into that very file."""
    path: Path | None
    """What external data is relative to: the file, where there is one."""
    in_file: bool = False
    version: FileVersion | None = None

    @property
    def name(self) -> str:
        return str(self.path) if self.in_file else self.proto.graph.name or "model"

    @property
    def data_folder(self) -> Path | None:
        return self.path.absolute().parent if self.path else None


def is_tflite(model: object) -> TypeGuard[str | os.PathLike[str]]:
    """By the file's identifier, whatever its name. `open_model` reports an unreadable file."""
    if isinstance(model, str | os.PathLike):
        with suppress(OSError, ValueError), Path(model).open("rb") as file:
            return file.read(8)[4:] == b"TFL3"
    return False


def open_model(model: ModelLike) -> Source:
    if isinstance(model, str | os.PathLike):
        return _read_file(Path(model))
    if isinstance(model, onnx.ModelProto):
        return Source(model, None)
    if type(model).__module__.partition(".")[0] != "onnx_ir":
        raise OpfitError(
            f"A {type(model).__name__} is not a model.",
            "Pass a path, an onnx.ModelProto or an onnx_ir.Model.",
        )
    import onnx_ir

    tensors = (value.const_value for value in model.graph.initializers.values())
    folders = (t.base_dir for t in tensors if isinstance(t, onnx_ir.ExternalTensor))
    path = next((Path(folder, "model.onnx") for folder in folders), None)
    return Source(onnx_ir.to_proto(model), path)


def _read_file(path: Path) -> Source:
    shown, head = repr(str(path)), b""
    try:
        with path.open("rb") as file:
            version, head = FileVersion.of(path, os.fstat(file.fileno())), file.read(64)
            if not head:
                raise OpfitError(f"{shown} is empty.", "Export or download the model again.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                proto = parse_model(wire.without_weights(mapped, path.name))
        if proto.HasField("graph") and proto.opset_import:  # These come last in a file.
            return Source(proto, path, True, version)
    except OSError as error:
        next_step = "Give the path of an .onnx or .tflite file."
        raise OpfitError(f"Cannot read {shown}: {error.strerror}.", next_step) from None
    except UnicodeEncodeError:
        raise OpfitError(f"The name {shown} is not valid UTF-8.", "Rename the file.") from None
    except (ValueError, DecodeError):
        pass
    for offset, magic, what, next_step in _OTHER_FORMATS:
        if head.startswith(magic, offset):
            raise OpfitError(f"{shown} is {what}, not an ONNX model.", next_step)
    raise OpfitError(
        f"{shown} is cut short, nested too deeply, or not an ONNX model or a TFLite one.",
        "Export or download the model again.",
    )
