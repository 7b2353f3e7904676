import pickle
import random
import tracemalloc

import numpy as np
import pytest
from models import normal

from opfit.errors import OpfitError
from opfit.ir.graph import BOOL, FLOAT16, FLOAT32, INT32, INT64, Value
from opfit.samples.reader import read_samples

X = {"x": Value(FLOAT32, (1, 3, "width"))}
STACK = normal(5, 1, 3, 4)


def stacked(samples, name="x"):
    return np.stack([sample[name] for sample in samples])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored",
    [STACK, STACK[:, 0], np.asfortranarray(STACK), STACK.astype(">f4"), STACK.astype(np.float64)],
    ids=["stacked", "joined", "fortran", "big-endian", "float64"],
)
def test_many_samples_in_one_file(tmp_path, save, stored):
    save(tmp_path / "s.npz", labels=np.arange(5), x=stored)
    samples = read_samples(tmp_path / "s.npz", X)
    assert (samples.shapes, samples.stacked) == ({"x": (1, 3, 4)}, True)
    np.testing.assert_array_equal(stacked(samples), STACK, strict=True)
    np.testing.assert_array_equal(stacked(samples[::-2]), STACK[::-2])


@pytest.mark.parametrize("given", [STACK, {"x": STACK}, list(STACK), [{"x": x} for x in STACK]])
def test_samples_in_memory(given):
    np.testing.assert_array_equal(stacked(read_samples(given, X)), STACK)


def test_one_sample(tmp_path):
    np.save(tmp_path / "s.npy", STACK[0])
    samples = read_samples(str(tmp_path / "s.npy"), X)
    assert not samples.stacked
    np.testing.assert_array_equal(stacked(samples), STACK[:1])


def test_a_folder_is_read_in_order_without_its_hidden_and_other_files(tmp_path):
    (tmp_path / "more").mkdir()
    np.savez(tmp_path / "more" / "c.npz", STACK[4])
    np.savez(tmp_path / "b.npz", x=STACK[1:4])
    np.save(tmp_path / "a.npy", STACK[0])
    for name in ("._a.npy", ".DS_Store", "notes.txt"):
        (tmp_path / name).write_text("not a sample")
    np.testing.assert_array_equal(stacked(read_samples(tmp_path, X)), STACK)


def test_several_inputs(tmp_path):
    declared = {
        "in:0/ids": Value(INT64, (1, 2)),
        "mask": Value(BOOL, (1, 2)),
        "length": Value(INT64, (1,)),
        "words": Value(np.dtype(object), (1,)),
        "rate": Value.of(np.array(16000)),
    }
    ids = np.arange(6, dtype=np.int32).reshape(3, 1, 2)
    np.savez(tmp_path / "s.npz", **{"in:0/ids": ids}, mask=ids % 2, length=2, words=["é"], rate=8)
    last = read_samples(tmp_path / "s.npz", declared)[-1]
    assert {name: (array.tolist(), array.dtype) for name, array in last.items()} == {
        "in:0/ids": ([[4, 5]], INT64),
        "mask": ([[False, True]], BOOL),
        "length": ([2], INT64),
        "words": (["é"], object),
    }


def test_an_infinity_that_was_given_is_kept():
    assert read_samples(np.full((1, 3, 1), -np.inf), X)[0]["x"].min() == -np.inf


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_samples(tmp_path, save):
    save(tmp_path / "s.npz", x=np.ones((400, 1, 3, 4096), np.float32))
    tracemalloc.start()
    total = sum(sample["x"].sum() for sample in read_samples(tmp_path / "s.npz", X))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 400 * 3 * 4096
    assert peak < 2**20


@pytest.mark.parametrize(
    ("given", "declared", "message"),
    [
        ({"input": STACK}, X, "no array for input 'x'. It has 'input'"),
        (STACK, X | {"y": X["x"]}, "no array for input 'x'.*named 'x', 'y'"),
        (normal(1, 4, 3), X, r"shape \[1, 4, 3\] for input 'x', which takes \[1, 3, width\]"),
        (STACK.astype(np.uint8), X, "type uint8 for input 'x', which takes float32"),
        (STACK, {"x": Value(INT64, None)}, "type float32"),
        (np.array([2**40]), {"x": Value(INT32, None)}, "int32, cannot hold"),
        (np.array([1e6]), {"x": Value(FLOAT16, None)}, "float16, cannot hold"),
        (np.where(STACK[3, 0, 1, 1] == STACK, np.nan, STACK), X, "sample 3, has NaN in input 'x'"),
        ({"x": STACK, "y": STACK[:2]}, X | {"y": X["x"]}, "5 for 'x', 2 for 'y'"),
        ([normal(1, 3, 4), normal(1, 3, 5)], X, r"Sample 1 has the shape \[1, 3, 5\]"),
        (STACK[:0], X, "no samples"),
        ([], X, "no samples"),
        ({"x": [[1.0], [1.0, 2.0]]}, X, "not made of arrays"),
        ("no-such-file.npz", X, "No such file"),
    ],
)
def test_what_does_not_fit_is_named(given, declared, message):
    with pytest.raises(OpfitError, match=message):
        list(read_samples(given, declared))


def test_an_empty_folder(tmp_path):
    with pytest.raises(OpfitError, match="holds no samples"):
        read_samples(tmp_path, X)


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    np.savez(tmp_path / "objects.npz", x=np.array([Trap()]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Trap()))
    for name, message in (("objects.npz", "pickled"), ("pickle.npy", "not an .npz or .npy")):
        with pytest.raises(OpfitError, match=message):
            read_samples(tmp_path / name, X)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_files_are_refused_or_keep_their_shape(tmp_path, save):
    save(tmp_path / "s.npz", x=STACK)
    whole, draw, refused = (tmp_path / "s.npz").read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] = draw.randrange(256)
        (tmp_path / "s.npz").write_bytes(damaged[: draw.choice([None] * 9 + [200])])
        try:
            assert stacked(read_samples(tmp_path / "s.npz", X)).shape[1:3] == (1, 3)
        except OpfitError:
            refused += 1
    assert refused > 100
