"""The operator reference says what the target data says."""

import runpy
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "docs" / "operators"


def test_the_reference_is_current():
    pages = runpy.run_path(str(FOLDER / "generate.py"))["pages"]()
    written = {path.name: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.md")}
    assert written == pages, "run python docs/operators/generate.py"
