"""Export trained models from the Hub, with samples, for benchmarks/quantization.py.

    python benchmarks/trained.py FOLDER PHOTOS.csv SENTENCES.tsv [NAME]...

It needs torch, timm and transformers. Both tables have the columns `label` and `split`
(calibration or evaluation), and `file` or `text`. The quantizer's constants were chosen on the
DEVELOPMENT models, which get spare calibration rows to be evaluated on. The BLIND ones are run only
for the published figures.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

DEVELOPMENT = {
    "mobilenetv2": "timm/mobilenetv2_100.ra_in1k",
    "efficientnet-b0": "timm/efficientnet_b0.ra_in1k",
    "mobilenetv3-small-dev": "timm/mobilenetv3_small_100.lamb_in1k",
    "minilm-dev": "sentence-transformers/all-MiniLM-L6-v2",
    "deit-tiny": "timm/deit_tiny_patch16_224.fb_in1k",
}
BLIND = {
    "efficientnet-lite0": "timm/efficientnet_lite0.ra_in1k",
    "mobilenetv3-large": "timm/mobilenetv3_large_100.ra_in1k",
    "convnext-atto": "timm/convnext_atto.d2_in1k",
    "distilbert-sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "e5-small": "intfloat/e5-small-v2",
}
COUNTS = {"calibration": 64, "evaluation": 200}
SIDE, TOKENS = 224, 64


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask)[0]


def image_model(repository: str, photos: Path):
    model = timm.create_model(f"hf_hub:{repository}", pretrained=True)
    mean, std = (np.array(model.pretrained_cfg[key]) for key in ("mean", "std"))

    def feed(row):
        image = Image.open(photos.with_name(row["file"])).resize((SIDE, SIDE), Image.BICUBIC)
        return {
            "input": np.float32((np.asarray(image) / 255 - mean) / std).transpose(2, 0, 1)[None]
        }

    return model, feed


def text_model(repository: str):
    kind = "AutoModelForSequenceClassification" if "sst" in repository else "AutoModel"
    model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)

    def feed(row):
        tokens = tokenizer([row["text"]], padding="max_length", truncation=True, max_length=TOKENS)
        return {name: np.array(tokens[name]) for name in ("input_ids", "attention_mask")}

    return FirstOutput(model), feed


def export(repository: str, folder: Path, photos: Path, sentences: Path) -> None:
    is_image = repository.startswith("timm/")
    model, feed = image_model(repository, photos) if is_image else text_model(repository)
    dialect = {} if is_image else {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
    with (photos if is_image else sentences).open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file, **dialect))
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in COUNTS.items():
        rows = [row for row in table if row["split"] == split][:count]
        if split == "evaluation" and repository in DEVELOPMENT.values():
            spare = [row for row in table if row["split"] == "calibration"]
            rows = spare[COUNTS["calibration"] :][:count]
        feeds = [feed(row) for row in rows]
        np.savez(folder / f"{split}.npz", **{k: np.stack([x[k] for x in feeds]) for k in feeds[0]})
    if is_image or "sst" in repository:
        np.save(folder / "labels.npy", [int(row["label"]) for row in rows])
    np.savez(folder / "inputs.npz", **feeds[0])
    example = tuple(map(torch.from_numpy, feeds[0].values()))
    names = {"input_names": [*feeds[0]], "output_names": ["output"]}
    torch.onnx.export(
        model.eval(), example, folder / "model.onnx", opset_version=17, dynamo=False, **names
    )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("folder", "photos", "sentences"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*")
    options, models = parser.parse_args(), DEVELOPMENT | BLIND
    for name in options.names or models:
        export(models[name], options.folder / name, options.photos, options.sentences)


if __name__ == "__main__":
    main()
