"""Forgiving spellings, and what the user is told after a mistake."""

from argparse import ArgumentTypeError

import pytest

from opfit.cli import values


@pytest.mark.parametrize(
    "text",
    ["1,3,8,8", "1x3x8x8", "1X3X8X8", "[1, 3, 8, 8]", "(1,3,8,8,)", "1 3 8 8", "1 x 3 x 8 x 8"],
)
def test_shapes(text):
    assert values.shape(f"a=b:0={text}") == ("a=b:0", (1, 3, 8, 8))


@pytest.mark.parametrize("text", ["x=1,,3", "x=-1,3", "x=1.5", "x=SIZE,3", "1,3", "=1"])
def test_what_is_no_shape(text):
    with pytest.raises(ArgumentTypeError):
        values.shape(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("16000", 16000), ("-.5", -0.5), ("True", True), ("1,2", [1, 2]), ("[[1], [2]]", [[1], [2]])],
)
def test_values(text, expected):
    assert repr(values.value(f"v={text}")) == repr(("v", expected))


def test_shares():
    assert [values.share(text) for text in ("0.5", "50%", "50", "1")] == [0.5, 0.5, 0.5, 1]
    with pytest.raises(ArgumentTypeError):
        values.share("150%")


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("chek plain.onnx", "check plain.onnx"),
        ("check plain.onnx -t sime", "check plain.onnx -t sima"),
        ("fit plain.onnx --traget=sima", "fit plain.onnx --target=sima"),
        ("check plain.onnx --format=jsno", "check plain.onnx --format=json"),
        ("check open.onnx --dim bach=1", "check open.onnx --dim batch=1"),
        ("check open.onnx --shape input=1x3x8x8", "check open.onnx --shape input:0=1x3x8x8"),
        ("check plain.onnx open.onnx -t snap", "check plain.onnx open.onnx -t synap"),
        ("ops Resise", "ops Resize"),
        ("rewrites product-as-cnv", "rewrites product-as-conv"),
    ],
)
def test_a_misspelling_ends_with_the_mended_command(opfit, wrong, right):
    outcome = opfit(wrong)
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.splitlines()[-1] == f"Try: opfit {right}"
    assert opfit(right).status == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit plain.onnx", "Missing -t/--target"),
        ("fit plain.onnx -t sima -t snpe", "one target"),
        ("fit open.onnx -t sima", "--shape input:0=SIZE,3,8,8"),
        ("fit plain.onnx -t sima --min-sqnr nan", "not a number"),
        ("check absent.onnx", "Cannot read 'absent.onnx'"),
        ("check plain.onnx --html nowhere/page.html", "'nowhere/page.html'"),
        ("run . --inputs input.npz", "plan.json"),
    ],
)
def test_bad_input(opfit, line, message):
    outcome = opfit(line)
    assert outcome.status == 2
    assert message in outcome.err
    assert outcome.err.splitlines()[-1].startswith("Try: opfit ")


def test_a_fault_in_opfit_is_not_taken_for_an_answer(opfit, monkeypatch):
    monkeypatch.setattr("opfit.cli.commands.targets.describe_targets", lambda: 1 / 0)
    outcome = opfit("targets")
    assert (outcome.status, "Traceback" in outcome.err) == (70, False)
    assert "Traceback" in opfit(outcome.err.splitlines()[-1].removeprefix("Try: opfit ")).err


def test_a_size_given_twice_is_refused(opfit):
    outcome = opfit("fit open.onnx -t sima --dim batch=1 --dim batch=2")
    assert outcome.status == 2 and "twice" in outcome.err
