"""Running models in onnxruntime, exactly as they are written."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_FATAL_ONLY = 4


class RunError(Exception):
    """onnxruntime could not load or run a model."""

    def __init__(self, error: Exception) -> None:
        super().__init__(" ".join(str(error).rpartition("Status Message: ")[2].split()))


class Session:
    """A loaded model, with graph optimizations off so that they can hide nothing."""

    _keeps_memory = True

    def __init__(self, model: Path | bytes, data_folder: Path | None = None) -> None:
        """`data_folder` holds the external data of a model that is given as bytes."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime  # Late: it is slow to import, and reads the line above as it does.

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.enable_cpu_mem_arena = self._keeps_memory
        options.enable_mem_pattern = False  # Planning it is quadratic on wide graphs.
        options.add_session_config_entry("session.disable_prepacking", "1")  # Keeps weights mapped.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if data_folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(data_folder))
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no base class.
            raise RunError(error) from None
        self._run_options = onnxruntime.RunOptions
        self.input_names: list[str] = [entry.name for entry in self._session.get_inputs()]
        self.output_names: list[str] = [entry.name for entry in self._session.get_outputs()]

    def run(self, tensors: Mapping[str, Any], seconds: float | None = None) -> dict[str, Any]:
        """All outputs, by name. Tensors that the model does not take are ignored.

        A run that takes over `seconds`, as an endless Loop would, fails.
        """
        options = timer = None
        if seconds:
            options = self._run_options()
            timer = threading.Timer(seconds, setattr, (options, "terminate", True))
            timer.start()
        try:
            feed = {name: tensors[name] for name in self.input_names}
            results = self._session.run(self.output_names, feed, options)
        except Exception as error:
            raise RunError(error) from None
        finally:
            if timer:
                timer.cancel()
        return dict(zip(self.output_names, results))

    def close(self) -> None:
        """Unmap the weights, without which Windows cannot delete or move their file."""
        del self._session

    def output_types(self) -> list[tuple[str, list[Any]]]:
        """What onnxruntime infers for each output: "tensor(float)" and the dimensions."""
        return [(entry.type, entry.shape) for entry in self._session.get_outputs()]


class Kernel(Session):
    """A model of one node. Hundreds live at once, so none keeps a pool of memory."""

    _keeps_memory = False

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            feed = dict(zip(self.input_names, inputs))
            results: list[Any] = self._session.run(self.output_names, feed)
        except Exception as error:
            raise RunError(error) from None
        return results
