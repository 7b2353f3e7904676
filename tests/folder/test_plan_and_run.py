import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import model, normal

from opfit.api.run import run
from opfit.errors import OpfitError
from opfit.folder.plan import plan_of, plan_stages, read_plan, write_plan
from opfit.folder.writer import write_stages
from opfit.formats.onnx.load import load
from opfit.formats.onnx.pins import Pins
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Graph, Value
from opfit.partition.stages import partition
from opfit.targets.catalog import load_target
from opfit.targets.legality import LegalityChecker

W, X = normal(32, 32), normal(3, 1, 32)
STORED_PLAN = Path(__file__).with_name("plan-format-1.json")
TEXT = """(float[1,32] x, float gain) => (float[1,32] file, int64[1,1] best) {
    a = Mish(x) b = Mul(a, gain) file = MatMul(b, w) best = ArgMax<axis=1>(file) }"""


def expected(x):
    return 2 * x * np.tanh(np.log1p(np.exp(x))) @ W


def write(path, text=TEXT, values=(("gain", 2),)):
    loaded, checker = (
        load(model(text, 18, w=W), Pins(values=dict(values))),
        LegalityChecker(load_target("sima")),
    )
    stages = partition(loaded.graph, [node for node in loaded.graph.nodes if node.op == "Mish"])
    path.mkdir()
    files = write_stages(path, loaded.graph, stages, checker.target)
    write_plan(path, plan_of(loaded, checker, plan_stages(path, stages, files, checker, {})))
    return path


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "out")


def edit_plan(folder, **changes):
    plan = json.loads((folder / "plan.json").read_text())
    plan["stages"][1] |= changes
    (folder / "plan.json").write_text(json.dumps(plan))


def test_each_file_is_valid_at_the_lowest_opset_that_holds_it(folder):
    found = {}
    for path in folder.rglob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        proto = onnx.load(path)
        found[path.name] = proto.opset_import[0].version, proto.ir_version
    assert found == {"0-host.onnx": (18, 8), "1-accelerator.onnx": (17, 8), "model.onnx": (18, 8)}


def test_the_same_model_gives_the_same_bytes(folder, tmp_path):
    again = write(tmp_path / "again")
    for path in folder.rglob("*.*"):
        assert path.read_bytes() == (again / path.relative_to(folder)).read_bytes()


def product(shape, compute):
    builder, x = Builder(), Value(FLOAT32, (1, shape[0]))
    y = builder.op("MatMul", x, builder.derive(shape, FLOAT32, compute))
    graph = Graph({"x": x}, {"y": y})
    return graph, partition(graph, [])


def test_a_weight_is_computed_once_for_all_files(tmp_path):
    calls = []
    graph, stages = product((256, 256), lambda: calls.append(1) or normal(256, 256))
    write_stages(tmp_path, graph, stages, load_target("sima"))
    [weight] = onnx.load(tmp_path / "model.onnx").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), normal(256, 256))
    assert calls == [1]


def test_a_stage_over_2_gb_needs_a_target_that_reads_external_data(tmp_path):
    with pytest.raises(OpfitError, match=r"3\.6 GB of weights, but rml-mps reads no external data"):
        write_stages(tmp_path, *product((30_000, 30_000), pytest.fail), load_target("rml-mps"))


def test_the_stored_plan_is_what_is_written_and_still_runs(folder):
    assert json.loads((folder / "plan.json").read_text()) == json.loads(STORED_PLAN.read_text())
    shutil.copy(STORED_PLAN, folder / "plan.json")
    plan = read_plan(folder)
    assert plan.pinned_values == {"gain": 2}
    assert [tensor.device_type for tensor in plan.stages[1].outputs] == [None, "int32"]
    np.testing.assert_allclose(run(folder, {"x": X[0]})["file"], expected(X[0]), atol=1e-4)


def test_stacked_samples_give_stacked_outputs_in_a_file(folder, tmp_path):
    np.savez(tmp_path / "x.npz", x=X, gain=5)
    result = run(folder, tmp_path / "x.npz", tmp_path / "y.npz")
    assert (result.samples, result.stacked, result.quantized) == (3, True, False)
    with np.load(tmp_path / "y.npz") as saved:
        np.testing.assert_allclose(saved["file"], expected(X), atol=1e-4)
        np.testing.assert_array_equal(saved["best"], expected(X).argmax(-1, keepdims=True))


def test_outputs_of_varying_shape_are_listed(tmp_path):
    folder = write(tmp_path / "out", "(float[2] x) => (int64[1,?] y) { y = NonZero(x) }", ())
    result = run(folder, np.float32([[1, 1], [0, 1]]), tmp_path / "y.npz")
    assert [array.tolist() for array in result["y"]] == [[[0, 1]], [[1]]]
    with np.load(tmp_path / "y.npz") as saved:
        assert saved["y/1"].tolist() == [[1]]


def test_the_quantized_twin_runs_unless_declined(folder):
    twin = model(
        "(float[1,32] a) => (float[] file, int64[] best) { file = Round(a) best = ArgMax(a) }"
    )
    onnx.save(twin, folder / "stages/1-accelerator.q.onnx")
    edit_plan(folder, quantized="stages/1-accelerator.q.onnx")
    result = run(folder, X)
    assert result.quantized
    np.testing.assert_array_equal(result["file"] % 1, 0)
    np.testing.assert_allclose(run(folder, X, quantized=False)["file"], expected(X), atol=1e-4)


@pytest.mark.parametrize("key", ["file", "quantized"])
def test_paths_may_not_leave_the_folder(folder, tmp_path, key):
    outside = shutil.copy(folder / "stages/1-accelerator.onnx", tmp_path / "outside.onnx")
    (folder / "link.onnx").symlink_to(outside)
    for name in ("../outside.onnx", str(outside), "link.onnx"):
        edit_plan(folder, **{key: name})
        with pytest.raises(OpfitError, match="outside its folder"):
            run(folder, X)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "plan.json").unlink(), "Cannot read .*plan.json"),
        (lambda folder: (folder / "plan.json").write_text("{"), "is damaged"),
        (lambda folder: (folder / "plan.json").write_text('{"format": 3}'), "has format 3"),
        (lambda folder: edit_plan(folder, device="gpu"), r"damaged.*stages\[1\].device"),
        (lambda folder: edit_plan(folder, file="gone.onnx"), "'gone.onnx', which is missing"),
        (lambda folder: edit_plan(folder, file="stages/0-host.onnx"), "No stage gives"),
        (lambda folder: (folder / "stages/0-host.onnx").write_bytes(b""), "is empty"),
    ],
)
def test_a_damaged_folder_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(OpfitError, match=message):
        run(folder, X)


def test_the_output_never_replaces_the_inputs_or_a_model(folder, tmp_path):
    np.savez(tmp_path / "x.npz", x=X)
    for path in (tmp_path / "x.npz", folder / "model.onnx"):
        before = path.read_bytes()
        with pytest.raises(OpfitError, match="Name another file"):
            run(folder, tmp_path / "x.npz", path)
        assert path.read_bytes() == before
