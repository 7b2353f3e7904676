"""Imports run downward only, and only target data and hand-off code know a vendor."""

import ast
import re
from pathlib import Path

import opfit

SOURCE = Path(opfit.__file__).parent
# From the top. A module may import from its own package and from any later line.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__", "demo", "examples"},
    {"api"},
    {"report"},
    {"handoff"},
    {"pipeline"},
    {"quantize"},
    {"folder"},
    {"specialize"},
    {"verify"},
    {"evaluation"},
    {"samples"},
    {"partition"},
    {"legalize"},
    {"rewrites"},
    {"cost"},
    {"targets"},
    {"runtime"},
    {"analysis"},
    {"formats"},
    {"ir"},
    {"results"},
    {"errors", "limits", "progress", "session", "shell"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}


def package_of(file):
    return file.relative_to(SOURCE).parts[0].removesuffix(".py")


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("opfit"):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name.split(".")[1] for name in names)


def test_imports_run_downward():
    upward = [
        f"{file.relative_to(SOURCE)} imports {imported}"
        for file in SOURCE.rglob("*.py")
        for imported in imported_packages(file)
        if imported in DEPTH and DEPTH[imported] < DEPTH[package_of(file)]
    ]
    assert upward == []


def test_only_the_hand_off_names_a_vendor():
    vendors = re.compile(r"\b(sima|spacemit|synap\w*|snpe|qualcomm|radeon|rml)\b", re.IGNORECASE)
    files = (f for f in SOURCE.rglob("*.py") if package_of(f) not in ("handoff", "cli"))
    assert [str(f.relative_to(SOURCE)) for f in files if vendors.search(f.read_text())] == []
