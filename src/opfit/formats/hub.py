"""Fetching a model from the Hugging Face Hub: the only code that uses the network."""

from __future__ import annotations

import posixpath
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from opfit.errors import OpfitError
from opfit.formats.onnx.source import is_tflite, open_model

_EXAMPLE = "Write it as hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx."
_Other = TypeVar("_Other")


def resolve(model: _Other) -> _Other | Path:
    """The local copy of the file at an `hf://` address. Anything else is returned as it is."""
    if not isinstance(model, str) or not model.startswith("hf://"):
        return model
    client = _client()
    try:
        address = client.parse_hf_uri(model)
    except ValueError as error:
        raise OpfitError(str(error).rstrip(".") + ".", _EXAMPLE) from None
    if not address.is_repo or not address.path_in_repo:
        raise OpfitError(f"{model!r} does not name a file in a repository.", _EXAMPLE)
    path = _download(client, address, address.path_in_repo)
    for location in () if is_tflite(path) else _data_files(path):
        _download(
            client, address, posixpath.join(posixpath.dirname(address.path_in_repo), location)
        )
    return path


def _client() -> ModuleType:
    try:
        import huggingface_hub
    except ImportError:
        pass
    else:
        if hasattr(huggingface_hub, "parse_hf_uri"):
            return huggingface_hub
    raise OpfitError(
        "Reading from the Hub needs a recent huggingface_hub.",
        "Run: pip install -U huggingface-hub",
    )


def _data_files(path: Path) -> list[str]:
    """The external data files that a model names. Loading refuses any outside its folder."""
    tensors = open_model(path).proto.graph.initializer
    named = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    inside = (name for name in named if not name.startswith("/") and ".." not in name.split("/"))
    return sorted(set(inside) - {path.name})


def _download(client: ModuleType, address: Any, file: str) -> Path:
    where = {"repo_type": address.type, "revision": address.revision}
    try:
        return Path(client.hf_hub_download(address.id, file, **where))
    except Exception as error:  # Its errors, and those of its HTTP client, share no base class.
        next_steps = {
            client.errors.GatedRepoError: "Accept its terms on its page, then: hf auth login",
            client.errors.RepositoryNotFoundError: "Check its name. If private: hf auth login",
            client.errors.RevisionNotFoundError: "Check the revision after the @.",
            client.errors.RemoteEntryNotFoundError: "Check the file's path within the repository.",
        }
        fitting = (step for kind, step in next_steps.items() if isinstance(error, kind))
        raise OpfitError(
            f"Cannot download {file!r} from {address.id}: {' '.join(str(error).split())}",
            next(fitting, "Check your connection."),
        ) from None
