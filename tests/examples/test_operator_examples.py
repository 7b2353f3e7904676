"""`ops --examples`: every row runs, and computes what its name says."""

import numpy as np
import onnx
import pytest

import opfit
from opfit.errors import OpfitError
from opfit.examples import write_examples
from opfit.formats.onnx.load import load
from opfit.targets.catalog import load_target, operators
from opfit.targets.legality import LegalityChecker

NO_COMPUTATION = {
    "sima": set(),
    "spacemit-2026.08": {"YoloDecode"},
    "synap": {"VARIABLE"},
    "snpe": set(),
    "rml-directml": {"RML_OP_PLACEHOLDER", "RML_OP_PORT"},
}
# These fold away, are composed, or (with constant indices) go by another name.
NOT_SEEN_AS_SUCH = {
    *("Constant", "ConstantOfShape", "Dropout", "Identity", "Range", "Shape", "Size"),
    *("RML_OP_CONST", "RML_OP_IDENTITY", "RML_OP_SHAPE", "FC", "ScaledTanh", "Gather"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    for target in NO_COMPUTATION:
        write_examples(target, root / target)
    return root


def tensors(folder):
    return dict(np.load(folder / "inputs.npz")), dict(np.load(folder / "outputs.npz"))


@pytest.mark.parametrize("target", NO_COMPUTATION)
def test_every_row_runs_or_says_why_not(folders, target):
    for info in operators(target):
        folder = folders / target / info.name
        if info.name in NO_COMPUTATION[target]:
            assert [path.name for path in folder.iterdir()] == ["README.md"]
            continue
        onnx.checker.check_model(folder / "model.onnx", full_check=True)
        outputs = opfit.run(folder, folder / "inputs.npz").outputs
        np.testing.assert_equal(outputs, tensors(folder)[1], info.name)
        assert any(y.size == 1 or y.min() < y.max() for y in outputs.values()), info.name


@pytest.mark.parametrize("target", NO_COMPUTATION)
def test_an_example_reaches_its_row_within_the_limits(folders, target):
    checker = LegalityChecker(load_target(target))
    for info in operators(target):
        if (info.onnx or info.idioms) and info.name not in NOT_SEEN_AS_SUCH | {"YoloDecode"}:
            graph = load(folders / target / info.name / "model.onnx").graph
            found = [a for a in checker.assess_graph(graph).values() if a.vendor_op == info.name]
            assert found, info.name
            refused = any(a.verdict in ("wrong", "unsupported") for a in found)
            assert refused == (info.precisions[checker.precision] == "unsupported"), info.name


def darknet_reorg(x):
    source, result = x.ravel(), np.empty(x.size, x.dtype)
    for k, j, i in np.ndindex(4, 8, 8):
        result[i + 8 * (j + 8 * k)] = source[2 * i + k % 2 + 16 * (2 * j + k // 2)]
    return [result.reshape(1, 16, 4, 4)]


def space_to_batch(x):
    return [np.concatenate([x[:, :, row::2, column::2] for row, column in np.ndindex(2, 2)])]


@pytest.mark.parametrize(
    ("name", "compute"),
    [
        ("synap/REORG", darknet_reorg),
        ("synap/SPACE2BATCH", space_to_batch),
        ("synap/REVERSE", lambda x: [x[..., ::-1]]),
        ("synap/REPEAT", lambda x: [np.repeat(x, [2, 1, 0, 3], 1)]),
        ("synap/SHUFFLECHANNEL", lambda x: [x[:, [0, 2, 1, 3]]]),
        ("synap/SIGNAL_FRAME", lambda x: [np.stack([x[:, i : i + 4] for i in (0, 2, 4)], 1)]),
        ("synap/MOMENTS", lambda x: [f(x, (2, 3), keepdims=True) for f in (np.mean, np.var)]),
        ("synap/UPSAMPLESCALE", lambda x: [x.repeat(2, 2).repeat(2, 3) / 2]),
        ("synap/FLOORDIV", lambda x, p: [np.floor(x / p)]),
        ("snpe/ScaledTanh", lambda x: [2 * np.tanh(x / 2)]),
        ("sima/Log10", lambda p: [np.log10(p)]),
    ],
)
def test_composed_operators_match_their_definitions(folders, name, compute):
    inputs, outputs = tensors(folders / name)
    for got, expected in zip(outputs.values(), compute(**inputs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


def test_a_users_operator_names_stay_inside_the_folder(tmp_path):
    (tmp_path / "t.toml").write_text('[ops."../up"]\nonnx = ["Relu"]\n[ops.Det]')
    assert write_examples(tmp_path / "t.toml", tmp_path / "out") == [
        tmp_path / "out" / "___up" / "model.onnx"
    ]
    assert "no example" in (tmp_path / "out" / "README.md").read_text()


def test_a_folder_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OpfitError, match="did not write it"):
        write_examples("sima", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
