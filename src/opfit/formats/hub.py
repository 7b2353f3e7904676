"""Fetching a model from the Hugging Face Hub: the only code that uses the network."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from typing import TypeVar

from opfit.errors import OpfitError
from opfit.formats.onnx.source import open_model

_SCHEME = "hf://"
_ADDRESS = re.compile(rf"{_SCHEME}(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")
_Other = TypeVar("_Other")


def resolve(model: _Other) -> _Other | Path:
    """The local copy of `hf://OWNER/NAME[@REVISION]/FILE`. Anything else is returned as it is."""
    if not isinstance(model, str) or not model.startswith(_SCHEME):
        return model
    address = _ADDRESS.fullmatch(model)
    if address is None:
        raise OpfitError(
            f"{model!r} does not name a file in a repository.",
            "Write it as hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx.",
        )
    path = _download(address, address["file"])
    for location in _data_files(path):
        _download(address, posixpath.join(posixpath.dirname(address["file"]), location))
    return path


def _data_files(path: Path) -> list[str]:
    """The external data files that a model names. Loading refuses any outside its folder."""
    tensors = open_model(path).proto.graph.initializer
    named = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    inside = (name for name in named if not name.startswith("/") and ".." not in name.split("/"))
    return sorted(set(inside) - {path.name})


def _download(address: re.Match[str], file: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise OpfitError(
            "Reading from the Hub needs huggingface_hub.", "Run: pip install huggingface-hub"
        ) from None
    try:
        return Path(hf_hub_download(address["repo"], file, revision=address["revision"]))
    except Exception as error:  # Its errors, and those of its HTTP client, share no base class.
        reason = str(error).partition("\n")[0]
        raise OpfitError(
            f"Cannot download {file!r} from {address['repo']}: {reason}",
            "Check the address and your connection; for a private model, run: hf auth login",
        ) from None
