"""The lowest versions that are declared are those that are tested."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_each_floor_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    floors = [re.sub(r">=([\d.]+).*", r"==\1", each) for each in project["dependencies"]]
    assert floors == (ROOT / "requirements-lowest.txt").read_text("utf-8").split()
