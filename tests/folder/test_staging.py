import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opfit.errors import OpfitError
from opfit.folder.staging import staged


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(directory, files, inputs=()):
    with staged(directory, inputs) as staging:
        fill(staging.path, files)
        return staging.commit()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".opfit.json")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@pytest.fixture
def out(tmp_path):
    write(tmp_path / "out", {"plan.json": "old", "stages/0.onnx": "old"})
    return tmp_path / "out"


UNTOUCHED = {"out/plan.json": "old", "out/stages/0.onnx": "old"}


def test_a_new_result_replaces_the_old_one_whole(out):
    write(out, {"plan.json": "new"})
    assert sorted(path.name for path in out.iterdir()) == [".opfit.json", "plan.json"]
    assert contents(out.parent) == {"out/plan.json": "new"}


def test_an_empty_folder_a_copied_one_and_a_link_are_taken(out, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copytree(out, tmp_path / "copy", copy_function=shutil.copy)
    (tmp_path / "link").symlink_to(out)
    for name in ("empty", "copy", "link", "deep/er/[new]"):
        write(tmp_path / name, {"plan.json": name})
        assert contents(tmp_path / name) == {"plan.json": name}
    assert (tmp_path / "link").is_symlink()


def test_without_a_commit_nothing_appears(tmp_path):
    with staged(tmp_path / "a" / "b") as staging:
        fill(staging.path, {"plan.json": "new"})
    assert not any(tmp_path.iterdir())


def test_the_users_files_survive_any_number_of_runs(out):
    own = {"notes.txt": "mine", "stages/model.dlc": "compiled", "logs/a/b.txt": "log"}
    fill(out, own | {"plan.json": "OLD", "report.html": "my own"})
    for _ in range(2):
        assert "notes.txt" in write(out, {"plan.json": "new", "report.html": "new"})
    # What lay among opfit's files moves aside, so that no tool takes it for the new model's.
    assert contents(out) == {
        "plan.json": "new",
        "report.html": "new",
        "notes.txt": "mine",
        "logs/a/b.txt": "log",
        "kept-1/plan.json": "OLD",
        "kept-1/report.html": "my own",
        "kept-1/stages/model.dlc": "compiled",
    }


def test_a_link_of_the_users_stays_a_link(out, tmp_path):
    fill(tmp_path, {"data/big.bin": "data"})
    (out / "data").symlink_to(tmp_path / "data")
    write(out, {"plan.json": "new"})
    assert (out / "data").readlink() == tmp_path / "data"
    assert contents(tmp_path / "data") == {"big.bin": "data"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine", "opfit did not write it"),
        ("mine/plan.json", "is a file"),
        ("mine/plan.json/x", "Cannot write"),
    ],
)
def test_what_opfit_did_not_write_is_refused(tmp_path, name, message):
    fill(tmp_path, {"mine/plan.json": '{"format": 1}'})
    with pytest.raises(OpfitError, match=message):
        write(tmp_path / name, {"plan.json": "new"})
    assert contents(tmp_path) == {"mine/plan.json": '{"format": 1}'}


def test_a_folder_that_appears_meanwhile_is_refused(tmp_path):
    with pytest.raises(OpfitError, match="did not write"), staged(tmp_path / "out") as staging:
        fill(tmp_path, {"out/notes.txt": "mine"})
        staging.commit()
    assert contents(tmp_path) == {"out/notes.txt": "mine"}


def test_a_folder_that_holds_the_input_or_the_shell_is_refused(out, monkeypatch):
    with pytest.raises(OpfitError, match=r"holds .*0\.onnx"):
        write(out, {}, [out / "stages" / "0.onnx"])
    monkeypatch.chdir(out)
    with pytest.raises(OpfitError, match="working directory"):
        write(".", {})
    assert contents(out.parent) == UNTOUCHED


def test_a_full_disk_leaves_the_previous_result(out):
    with pytest.raises(OpfitError, match="No space left"), staged(out) as staging:
        fill(staging.path, {"plan.json": "half"})
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert contents(out.parent) == UNTOUCHED


def test_an_interrupt_between_the_renames_leaves_the_previous_result(out, monkeypatch):
    def rename(source, destination):
        if source.name == "next":
            raise KeyboardInterrupt
        os.rename(source, destination)  # noqa: PTH104 (this stands in for Path.rename)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        write(out, {"plan.json": "new"})
    assert contents(out.parent) == UNTOUCHED


KILLED = """
import os, pathlib, sys
from opfit.folder.staging import staged
pathlib.Path.rename = lambda a, b: os._exit(9) if a.name == sys.argv[2] else os.rename(a, b)
with staged(sys.argv[1]) as staging:
    (staging.path / "plan.json").write_text("killed")
    staging.commit()
"""


@pytest.mark.parametrize("before_moving", ["out", "next"])
def test_after_a_kill_the_next_run_restores_and_tidies(out, before_moving):
    fill(out, {"notes.txt": "mine"})
    assert subprocess.run([sys.executable, "-c", KILLED, out, before_moving]).returncode == 9
    with staged(out):
        assert contents(out) == {"plan.json": "old", "stages/0.onnx": "old", "notes.txt": "mine"}
    write(out, {"plan.json": "new"})
    assert contents(out.parent) == {"out/plan.json": "new", "out/notes.txt": "mine"}


def test_runs_into_folders_of_one_name_do_not_meet(tmp_path):
    with staged(tmp_path / "new" / "out") as slower:
        fill(slower.path, {"plan.json": "slow"})
        write(tmp_path / "out", {"plan.json": "fast"})
        slower.commit()
    assert contents(tmp_path) == {"new/out/plan.json": "slow", "out/plan.json": "fast"}


def test_of_two_runs_at_once_the_slower_fails_whole(out):
    with pytest.raises(OpfitError, match="Another run"), staged(out) as slower:
        fill(slower.path, {"a": "slow"})
        write(out, {"plan.json": "fast"})
        fill(slower.path, {"b": "slow"})
        slower.commit()
    assert contents(out.parent) == {"out/plan.json": "fast"}
