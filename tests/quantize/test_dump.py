import numpy as np
import onnx
import pytest
from quantizing import CNN, Fitted, like, named

from opfit.errors import OpfitError
from opfit.quantize.board_dump import compare_dump
from opfit.session import Session

TENSORS = ["r", "e", "t", "y"]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    model, feeds = named(CNN)
    return Fitted(model, like(feeds), "snpe-htp", tmp_path_factory.mktemp("fit") / "out"), feeds


def board(fitted, feeds, faulty=None):
    """The stage's tensors on a board, on which one node may have its weights reversed."""
    stage = fitted.stage()
    for tensor in stage.graph.initializer:
        if tensor.name == f"{faulty}/stored":
            wrong = onnx.numpy_helper.to_array(tensor)[:, ::-1]
            tensor.CopyFrom(onnx.numpy_helper.from_array(wrong, tensor.name))
    stage.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in ("r", "e", "t", "e/stored")
    )
    return Session(stage.SerializeToString()).run(feeds)


def test_the_faulty_layer_departs_and_those_after_it_do_not(fitted, tmp_path):
    tensors = board(*fitted, faulty="v")
    for name in TENSORS:
        np.save(tmp_path / name, tensors[name])
    np.save(tmp_path / "stray", tensors["y"])
    found = compare_dump(fitted[0].folder, tmp_path, fitted[1])
    assert [(x.tensor, x.departs) for x in found.tensors] == [(n, n == "e") for n in TENSORS]
    assert (found.first_departure.layer, found.first_departure.op) == ("e", "Conv")
    assert found.tensors[2].sqnr < 10 < 100 < found.tensors[2].own_sqnr
    assert found.unmatched == ("stray.npy",)


def test_raw_codes_with_channels_last_and_other_ties_agree(fitted, tmp_path):
    codes = board(*fitted)["e/stored"]
    np.moveaxis(codes - (codes % 3 == 1), 1, -1).astype("uint8").tofile(tmp_path / "e.raw")
    (found,) = compare_dump(fitted[0].folder, tmp_path, fitted[1], min_sqnr=60).tensors
    assert 25 < found.sqnr < 60 and not found.departs


def test_a_dump_that_does_not_belong_is_refused(fitted, tmp_path):
    with pytest.raises(OpfitError, match="named after a tensor"):
        compare_dump(fitted[0].folder, tmp_path, fitted[1])
    np.save(tmp_path / "e", np.zeros(7))
    with pytest.raises(OpfitError, match=r"shape \[1, 8, 8, 8\]"):
        compare_dump(fitted[0].folder, tmp_path, fitted[1])
