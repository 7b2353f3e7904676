"""Put the hand-off files through the SyNAP toolkit's own metafile parser and graph splitter.

    PYTHONPATH=TOOLKIT ~/.cache/opfit-acuity/bin/python benchmarks/synap_toolkit.py FOLDER...

TOOLKIT is a clone of github.com/synaptics-synap/toolkit, and each FOLDER is what `fit -t synap`
wrote. The exit status is 1 if the toolkit refuses a file, or reads it otherwise than it was meant.
"""

import json
import re
import shlex
import sys
import tempfile
from pathlib import Path

import onnx
from pysynap.graph_segmenter import segment
from pysynap.meta import Delegate, DelegateInfo, load_metafile
from pysynap.network import parse_network

DELEGATES = {"accelerator": Delegate.NPU, "host": Delegate.CPU}


def has_batch(x):
    """The toolkit takes the first axis for one, and makes it 1."""
    return len(x.shape) > 1 and x.shape[0] == 1


def check_stage(model, meta, scratch):
    network = parse_network(model_path=model, work_dir=scratch)
    inputs = [network.tensors_manager.tensors[x] for x in network.meta_manager.inputs]
    assert meta.input_names() == [x.name for x in inputs], "the inputs' names differ"
    assert meta.input_shapes() == [list(x.shape) for x in inputs], "the inputs' shapes differ"
    assert all(map(has_batch, inputs)), "an input has no batch"
    assert len(meta.outputs) == len(network.meta_manager.outputs), "the outputs differ"


def check_bundle(model, meta, scratch, folder):
    def nodes(path):
        return {n.output[0] for n in onnx.load(path).graph.node if n.op_type != "Identity"}

    split = segment(model, meta, DelegateInfo(Delegate.NPU, ""), scratch, scratch)
    stages = json.loads((folder / "plan.json").read_text())["stages"]
    planned = {n: DELEGATES[s["device"]] for s in stages for n in nodes(folder / s["file"])}
    given = {
        name: split.target_delegates[key].type
        for key, subgraph in split.subgraphs.items()
        for name in nodes(subgraph.model_file)
    }
    assert given == planned, "some nodes get another delegate than planned"
    parts = (
        split.subgraphs[k] for k, x in split.target_delegates.items() if x.type is Delegate.NPU
    )
    assert all(has_batch(x) for part in parts for x in part.inputs), "a part's input has no batch"


def main():
    results = []
    for folder in map(Path, sys.argv[1:]):
        script = (folder / "vendor/next.sh").read_text()
        for words in map(shlex.split, re.findall(r"synap_convert --model .*", script)):
            model, metafile = (folder / "vendor" / words[place] for place in (2, 4))
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    given = model, load_metafile(metafile), Path(scratch)
                    is_bundle = metafile.name == "joined.yaml"
                    check_bundle(*given, folder) if is_bundle else check_stage(*given)
            except Exception as error:  # The toolkit raises plain Exception too.
                print(f"{metafile}: {error}")
                results.append((metafile.name, False))
            else:
                results.append((metafile.name, True))
    for name in ("meta.yaml", "joined.yaml"):
        passed = [is_taken for each, is_taken in results if each == name]
        print(f"{name}: {sum(passed)} of {len(passed)} are read as meant.")
    return 0 if all(is_taken for _, is_taken in results) else 1


if __name__ == "__main__":
    sys.exit(main())
