"""Labels as people save and type them."""

import numpy as np
import pytest

from opfit.errors import OpfitError
from opfit.ir.graph import FLOAT32, Value
from opfit.samples.labels import read_labels
from opfit.samples.reader import read_samples


@pytest.fixture
def samples(tmp_path):
    for name in ("cat/a", "cat/b", "dog/c d"):
        (path := tmp_path / "set" / f"{name}.npy").parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.zeros(2, "float32"))
    return read_samples(tmp_path / "set", {"x": Value(FLOAT32, (2,), "x")})


def typed(text, samples, tmp_path, encoding="utf-8"):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    return read_labels(tmp_path / "labels.csv", samples).classes.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0\n0\n1",
        "\ufeff0\r\n0 \r\n\r\n1.0\r\n",
        "# classes\nLabel\n0\n0\n1\n",
        "cat\ncat\nsea dog\n",
        "c d.npy 1\na.npy 0\nb.npy 0\n",
        'file,label\n"dog\\c d.npy", 1\ncat/a.npy,0\nb,0\n,\n',
        "class_id;file;author\n1;c d;x\n0;a;y\n0;b;z\n",
        "\tlabel\n0\t0\n1\t0\n2\t1\n",
        "0,0,1\n",
        "0.000e+00\n0.000e+00\n1.000e+00\n",
        "sep=;\nTest set\n;file;label\n;a;0\n;b;0\n;c d;1\n",
    ],
)
def test_typed_labels_are_read(text, samples, tmp_path):
    assert typed(text, samples, tmp_path) == [0, 0, 1]


def test_labels_come_from_arrays_and_from_folders(samples, tmp_path):
    np.save(tmp_path / "y.npy", [[0], [0], [1]])
    np.savez(tmp_path / "y.npz", x=np.zeros(3), labels=[0.0, 0.0, 1.0])
    for given in ([0, 0, 1], tmp_path / "y.npy", tmp_path / "y.npz", tmp_path / "set"):
        assert read_labels(given, samples).classes.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0\n1\n", "has 2 labels, for 3 samples"),
        ("", "has 0 labels"),
        ("0\nO\n1\n", "the label 'O'"),
        ("0\n0.5\n1\n", "the label '0.5'"),
        ("a,0\nb,0\ncd,1\n", "no line for the sample 'c d.npy'"),
        ("a,0\nb,0\nc d,1\ne,1\n", "names 'e', which is not among"),
        ("a,0\na,1\nb,0\n", "names 'a' twice"),
        ("a,0\nb\nc d,1\n", "a line unlike its first: 'b'"),
    ],
)
def test_labels_that_do_not_match_are_named(text, message, samples, tmp_path):
    with pytest.raises(OpfitError, match=message):
        typed(text, samples, tmp_path)


def test_another_encoding_is_named(samples, tmp_path):
    with pytest.raises(OpfitError, match="not UTF-8"):
        typed("0\n0\n1\n", samples, tmp_path, "utf-16")


def test_classes_must_be_the_models(samples, tmp_path):
    with pytest.raises(
        OpfitError, match="gives sample 2 the class 3, but the model has the classes"
    ):
        read_labels([0, 1, 3], samples).require_within(3)
    with pytest.raises(OpfitError, match="names 2 classes, but the model has 3"):
        read_labels(tmp_path / "set", samples).require_within(3)
