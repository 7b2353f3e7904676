"""hf:// addresses, through the Hub's real client and a local server."""

import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import onnx
import pytest
from graphs import example
from huggingface_hub import constants

import opfit


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """The revisions and the files that were asked for."""
    remote, made = tmp_path / "remote", {}
    (remote / "onnx").mkdir(parents=True)
    model, _ = example("x[1,32] #w[32,32] | y = MatMul(x, w)")
    onnx.save(model, remote / "onnx/model.onnx", save_as_external_data=True, location="w.bin")

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, file = self.path.removeprefix("/acme/net/resolve/").partition("/")
            made[unquote(revision), file] = None
            exists = (remote / file).is_file()
            self.data = (remote / file).read_bytes() if exists else b""
            self.send_response(200 if exists else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(self.data).hexdigest()}"')
            self.send_header("Content-Length", str(len(self.data)))
            if not exists:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield made
        server.shutdown()


@pytest.mark.parametrize(
    ("repository", "revision"),
    [("acme/net@v2", "v2"), ("models/acme/net", "main"), ("acme/net@refs/pr/1", "refs/pr/1")],
)
def test_it_fetches_the_model_and_its_external_data(requests, repository, revision, tmp_path):
    address = f"hf://{repository}/onnx/model.onnx"
    result = opfit.fit(address, "snpe", tmp_path / "out")
    assert (result.model, result.fits, result.after.placement.macs) == (address, True, 32 * 32)
    assert list(requests) == [(revision, "onnx/model.onnx"), (revision, "onnx/w.bin")]


@pytest.mark.parametrize(
    ("address", "message", "count"),
    [
        ("hf://acme/net", "does not name a file", 0),
        ("hf://acme/net/absent.onnx", "Cannot download 'absent.onnx'.*404.*file's path", 1),
        ("acme/net/onnx/model.onnx", "Cannot read", 0),
    ],
)
def test_mistakes(requests, address, message, count):
    with pytest.raises(opfit.OpfitError, match=message):
        opfit.check(address)
    assert len(requests) == count


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(opfit.OpfitError, match="pip install -U huggingface-hub"):
        opfit.check("hf://acme/net/model.onnx")
