"""hf:// addresses, against a stand-in for the Hub's client."""

import shutil
import sys
from types import SimpleNamespace

import onnx
import pytest
from graphs import example

import opfit


@pytest.fixture
def requests(tmp_path, monkeypatch):
    remote, cache, made = tmp_path / "remote", tmp_path / "cache", []
    for folder in (remote, cache):
        (folder / "onnx").mkdir(parents=True)
    model, _ = example("x[1,32] #w[32,32] | y = MatMul(x, w)")
    onnx.save(model, remote / "onnx/model.onnx", save_as_external_data=True, location="w.bin")

    def hf_hub_download(repo, file, revision):
        made.append((repo, file, revision))
        return shutil.copy(remote / file, cache / file)

    client = SimpleNamespace(hf_hub_download=hf_hub_download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    return made


def test_it_fetches_the_model_and_its_external_data(requests):
    address = "hf://acme/net@v2/onnx/model.onnx"
    result = opfit.check(address, "snpe")
    assert (result.model, result.placement.macs) == (address, 32 * 32)
    assert requests == [("acme/net", "onnx/model.onnx", "v2"), ("acme/net", "onnx/w.bin", "v2")]


@pytest.mark.parametrize(
    ("address", "message", "count"),
    [
        ("hf://acme/net", "does not name a file", 0),
        ("hf://acme/net/absent.onnx", "Cannot download 'absent.onnx'", 1),
        ("acme/net/onnx/model.onnx", "Cannot read", 0),
    ],
)
def test_mistakes(requests, address, message, count):
    with pytest.raises(opfit.OpfitError, match=message):
        opfit.check(address)
    assert len(requests) == count


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(opfit.OpfitError, match="pip install huggingface-hub"):
        opfit.check("hf://acme/net/model.onnx")
