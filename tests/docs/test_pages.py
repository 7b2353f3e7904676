"""Runs what the documentation shows, page by page, against the demo model.

In sh and console blocks, each `opfit` or `python -m opfit...` line must exit with 0, or with N if
it ends in `# exits N`. A python block is executed. A toml block that starts with `# NAME.toml` is
saved under that name. `<!-- not run -->` on the line before a block leaves it out.
"""

import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from opfit.cli import execute
from opfit.cli.parser import build_parser
from opfit.demo import demo_model

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?((?:opfit |python -m opfit).*?)(?:# exits (\d+))?$", re.MULTILINE)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(demo_model(), "demo.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (16, 32, 32, 3), np.uint8)
    samples = pixels.transpose(0, 3, 1, 2)[:, np.newaxis] / np.float32(255)
    np.savez("samples.npz", image=samples)
    np.savez("input.npz", image=samples[0])
    Path("photos").mkdir()
    for index, photo in enumerate(pixels):
        Image.fromarray(photo).save(f"photos/{index}.png")


def run(line):
    """The exit status of a line, less any redirection or pipe at its end."""
    words = takewhile(lambda word: word not in (">", ">>", "|"), shlex.split(line, comments=True))
    program, *arguments = words
    if program == "python":
        return subprocess.run([sys.executable, *arguments]).returncode
    try:
        return execute(arguments)
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, folder):
    namespace = {}
    for skipped, language, text in BLOCK.findall(page.read_text("utf-8")):
        if skipped:
            continue
        if language == "python":
            exec(compile(text, str(page), "exec"), namespace)
        elif language == "toml" and (named := re.match(r"# (\S+\.toml)\n", text)):
            Path(named[1]).write_text(text, "utf-8")
        elif language in ("sh", "console"):
            for line, status in COMMAND.findall(text.replace("\\\n", " ")):
                assert run(line) == int(status or 0), line


def test_every_command_and_option_is_documented():
    page = (ROOT / "docs" / "commands.md").read_text("utf-8")
    for name, command in build_parser().commands.items():
        assert f"opfit {name}" in page
        assert [flag for flag in command.options if not re.search(rf"{flag}\b", page)] == []
