"""The built-in tables hold what the vendors' pages hold."""

import subprocess
import sys
from collections import Counter

import msgspec
import pytest

from opfit.targets.catalog import builtin_names, describe_targets, load_target, operators
from opfit.targets.files import DATA
from opfit.targets.properties import PROPERTIES
from opfit.targets.validation import Validator
from opfit.targets.vocabulary import PRECISION, TERMS


def tally(target: str, precision: str) -> dict[str, int]:
    return Counter(info.precisions[precision] for info in operators(target))


def one(target: str, name: str):
    (info,) = (info for info in operators(target) if info.name == name)
    return info


def test_operator_counts():
    assert {info.name: info.operators for info in describe_targets()} == {
        **dict.fromkeys(("sima", "sima-3.0"), 62),
        "spacemit": 66,
        "spacemit-2026.08": 84,
        "synap": 107,
        **dict.fromkeys(("snpe", "snpe-htp"), 125),
        **dict.fromkeys(("rml-directml", "rml-miopen", "rml-mps"), 81),
    }


def test_sima_columns():
    assert tally("sima", "int8") == {"ok": 57, "risky": 3, "unsupported": 2}
    assert tally("sima", "bf16") == {"ok": 42, "risky": 19, "unsupported": 1}
    assert [info.name for info in operators("sima") if "5D" in info.tags] == [
        *("BroadcastTo", "Concat", "Conv", "ConvTranspose", "InstanceNorm"),
        *("Pow", "QuickGelu", "Reshape", "Variance"),
    ]


def test_synap_type_rows_and_engines():
    rows = [row for info in operators("synap") for row in info.rows]
    assert len(rows) == 423
    assert Counter(engine for row in rows for engine in row.engines) == {
        "NN": 20,
        "TP": 133,
        "PPU": 320,
    }
    assert one("synap", "POOL").engines == {
        **dict.fromkeys(("uint8", "int8", "int16"), "NN"),
        "fp16": "TP",
        "fp32": "PPU",
    }
    assert one("synap", "FULLY_CONNECTED").precisions["fp16"] == "unsupported"


def test_radeon_back_ends_and_codes():
    assert tally("rml-directml", "fp32") == {"ok": 78, "risky": 3}
    assert tally("rml-miopen", "fp32") == {"ok": 53, "risky": 3, "unsupported": 25}
    assert tally("rml-mps", "fp16") == {"ok": 47, "risky": 1, "wrong": 2, "unsupported": 31}
    codes = [info.code for info in operators("rml-mps")]
    assert codes == sorted(set(codes))
    assert (codes[0], one("rml-mps", "RML_OP_PORT").code, codes[-1]) == (1010, 1625, 2080)


def test_snpe_typos_are_mended():
    assert one("snpe", "Tile").versions == (1, 6, 13)
    assert one("snpe", "ReduceL2").versions == (1, 11, 13, 18)
    assert one("snpe", "MatMul").onnx_urls == ("https://onnx.ai/onnx/operators/onnx__MatMul.html",)


def test_htp_only_narrows_the_converter():
    wide, narrow = load_target("snpe"), load_target("snpe-htp")
    assert list(narrow.ops) == list(wide.ops)
    assert all(rule in narrow.rules_of(key) for key in wide.ops for rule in wide.rules_of(key))


@pytest.mark.parametrize("name", builtin_names())
def test_built_in_targets_pass_the_checks_on_a_users(name):
    target = load_target(name)
    Validator(target, DATA / name, [target.handoff]).check(target)
    assert target.name == name


def test_every_term_has_a_function():
    assert PROPERTIES.keys() | {"version", "idiom", "follows_idiom", PRECISION} == TERMS.keys()


def test_lookup_by_either_name_and_by_text():
    def found(target, **query):
        return [info.name for info in operators(target, **query)]

    assert found("SIMA", name="gather") == ["Gather", "Take"]
    assert found("rml-mps", name="logn") == found("rml-mps", name="Log") == ["RML_OP_LOGN"]
    assert found("spacemit", name="Exp") == []
    assert found("snpe", search="DILATION") == ["MaxPool"]
    assert [info.listed for info in operators("sima", name="Gemm")] == [False]
    assert msgspec.to_builtins(operators("sima"))[0]["name"] == "Add"


def test_listing_imports_nothing_heavy():
    code = (
        "import sys; from opfit.targets.catalog import *;"
        "[operators(info.name) for info in describe_targets()];"
        "print(sorted({'numpy', 'onnx', 'onnxruntime'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
