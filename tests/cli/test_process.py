"""What only a whole process shows: imports, terminals, pipes and signals."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

pty = pytest.importorskip("pty")
OPFIT = [sys.executable, "-m", "opfit"]


def on_a_terminal(*words, **environment):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    with subprocess.Popen([*OPFIT, *words], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How a terminal says that its writer has gone.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode()


@pytest.mark.parametrize("line", ["--help", "targets", "ops Resize", "ops --format json"])
def test_the_quick_commands_import_nothing_heavy(line):
    command = [sys.executable, "-X", "importtime", "-m", "opfit", *line.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {row.rpartition("|")[2].strip() for row in log.splitlines()}
    assert imported & {"opfit.cli", "numpy", "onnx", "onnxruntime"} == {"opfit.cli"}


def test_colour_on_a_terminal_unless_it_is_declined():
    assert "\x1b[36msima\x1b[0m" in on_a_terminal("targets")
    assert "\x1b" not in on_a_terminal("targets", NO_COLOR="1")


def test_progress_is_erased_before_the_result(opfit):
    progress, _, result = on_a_terminal("fit", "plain.onnx", "-t", "sima").rpartition("\r\x1b[K")
    assert progress.strip()
    assert "plain.onnx on sima" in result.splitlines()[0]


@pytest.mark.parametrize("word", ["targets", "--help"])
def test_a_closed_pipe_is_quiet(word):
    reader, writer = os.pipe()
    os.close(reader)
    finished = subprocess.run([*OPFIT, word], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert finished.stderr == b""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_is_quiet(tmp_path, number):
    os.mkfifo(model := tmp_path / "model.onnx")
    with subprocess.Popen(
        [*OPFIT, "check", model],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Ignored in some jobs.
    ) as process:
        with model.open("wb"):  # Returns once opfit is waiting to read.
            process.send_signal(number)
            assert process.communicate()[1] == b""
        assert process.returncode == 128 + number


def test_the_bash_script_completes():
    script = """source <(opfit completion bash)
        COMP_LINE='opfit check -t sy'; COMP_POINT=${#COMP_LINE}; _opfit; echo "${COMPREPLY[@]}"
    """
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == "synap\n"
