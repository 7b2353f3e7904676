"""Rebuild the networks whose timings the vendors publish, with random weights.

    python benchmarks/published.py FOLDER

It needs torch and timm. benchmarks/timings.toml has the timings, and says which network each is of.
"""

import sys
import tomllib
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
from torch import nn

# timm imports torchvision for its data pipeline, and has no use for it here.
for part in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
    sys.modules[f"torchvision{part}"] = MagicMock(FrozenBatchNorm2d=type("Unused", (), {}))
import timm  # noqa: E402

# Depth, width and the most channels, by size.
YOLO_V5 = {"n": (0.33, 0.25, 1024), "s": (0.33, 0.5, 1024), "m": (0.67, 0.75, 1024)}
YOLO_V8 = YOLO_V5 | {"m": (0.67, 0.75, 768)}
CLASSES, BINS = 80, 16
JOINTS, LANDMARKS = 17 * 3, 5 * 2


def unit(inputs, outputs, kernel=1, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2), nn.SiLU())


class CrossStage(nn.Module):
    """YOLOv5's C3 block, or YOLOv8's C2f."""

    def __init__(self, inputs, outputs, depth, residual, is_v8):
        super().__init__()
        half, self.residual, self.is_v8 = outputs // 2, residual, is_v8
        self.heads = nn.ModuleList(
            [unit(inputs, outputs)] if is_v8 else [unit(inputs, half), unit(inputs, half)]
        )
        steps = (
            nn.Sequential(unit(half, half, 3 if is_v8 else 1), unit(half, half, 3))
            for _ in range(depth)
        )
        self.steps = nn.ModuleList(steps)
        self.tail = unit((2 + depth * is_v8) * half, outputs)

    def forward(self, x):
        parts = [*self.heads[0](x).chunk(2, 1)] if self.is_v8 else [head(x) for head in self.heads]
        for step in self.steps:
            y = parts[-1] + step(parts[-1]) if self.residual else step(parts[-1])
            parts = [*parts, y] if self.is_v8 else [parts[0], y]
        return self.tail(torch.cat(parts, 1))


class FaceStem(nn.Module):
    """YOLOv5-face's way to a quarter of the size."""

    def __init__(self, width):
        super().__init__()
        self.first, self.last = unit(3, width, 3, 2), unit(2 * width, width)
        self.branch = nn.Sequential(unit(width, width // 2), unit(width // 2, width, 3, 2))

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([self.branch(x), nn.functional.max_pool2d(x, 2)], 1))


class Yolo(nn.Module):
    def __init__(self, is_v8, size, task):
        super().__init__()
        depth, width, most = (YOLO_V8 if is_v8 else YOLO_V5)[size]
        c = [int(min(64 * 2**level, most) * width) for level in range(5)]

        def block(inputs, outputs, count=3, residual=False):
            return CrossStage(inputs, outputs, round(count * depth), residual, is_v8)

        def narrowing(inputs, outputs):
            return nn.Identity() if is_v8 else unit(inputs, outputs)

        def head(inputs, hidden, outputs):
            return nn.Sequential(
                unit(inputs, hidden, 3), unit(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1)
            )

        self.is_v8, self.task, classes = is_v8, task, 1 if task else CLASSES
        self.stem = FaceStem(c[0]) if task == "face" else unit(3, c[0], 3 if is_v8 else 6, 2)
        self.backbone = nn.ModuleList(
            nn.Sequential(unit(a, b, 3, 2), block(b, b, count, True))
            for a, b, count in zip(c, c[1:], (3, 6, 6 if is_v8 else 9, 3))
        )
        if task == "face":
            self.backbone[0] = block(c[0], c[1], 3, True)
        self.pyramid = nn.ModuleList([unit(c[4], c[4] // 2), unit(2 * c[4], c[4])])
        top, middle = (c[4], c[3]) if is_v8 else (c[3], c[2])
        self.narrow = nn.ModuleList([narrowing(c[4], top), narrowing(c[3], middle)])
        self.down = nn.ModuleList([unit(c[2], c[2], 3, 2), unit(c[3], c[3], 3, 2)])
        sizes = (top + c[3], c[3]), (middle + c[2], c[2]), (c[2] + middle, c[3]), (c[3] + top, c[4])
        self.neck = nn.ModuleList(block(*each) for each in sizes)
        if is_v8:
            self.boxes = nn.ModuleList(head(n, 4 * BINS, 4 * BINS) for n in c[2:])
            self.scores = nn.ModuleList(head(n, max(c[2], classes), classes) for n in c[2:])
            self.joints = nn.ModuleList(head(n, JOINTS, JOINTS) for n in c[2:] if task == "pose")
            self.expectation = nn.Conv2d(BINS, 1, 1, bias=False)
        else:
            values = 5 + classes + LANDMARKS * (task == "face")
            self.scores = nn.ModuleList(nn.Conv2d(n, 3 * values, 1) for n in c[2:])

    def forward(self, x):
        x = self.stem(x)
        _, p3, p4, x = [x := stage(x) for stage in self.backbone]
        pooled = [x := self.pyramid[0](x)]
        pooled += [x := nn.functional.max_pool2d(x, 5, 1, 2) for _ in range(3)]
        top = self.narrow[0](self.pyramid[1](torch.cat(pooled, 1)))
        middle = self.narrow[1](self.neck[0](torch.cat([doubled(top), p4], 1)))
        levels = [self.neck[1](torch.cat([doubled(middle), p3], 1))]
        for down, neck, side in zip(self.down, self.neck[2:], (middle, top)):
            levels.append(neck(torch.cat([down(levels[-1]), side], 1)))
        scores = [head(x) for head, x in zip(self.scores, levels)]
        if self.task == "face":
            return scores
        if not self.is_v8:
            return torch.cat([*map(decoded, scores)], 1)
        scores = torch.cat([x.flatten(2) for x in scores], 2).sigmoid()
        boxes = torch.cat([head(x).flatten(2) for head, x in zip(self.boxes, levels)], 2)
        boxes = self.expectation(boxes.view(1, 4, BINS, -1).transpose(1, 2).softmax(1))
        joints = [head(x).flatten(2) for head, x in zip(self.joints, levels)]
        joints = [torch.cat(joints, 2)] if joints else []
        return torch.cat([boxes.view(1, 4, -1), scores, *joints], 1)


def decoded(x):
    """One level of YOLOv5, as boxes and scores for each anchor."""
    x = x.view(1, 3, 5 + CLASSES, *x.shape[2:]).permute(0, 1, 3, 4, 2).sigmoid()
    centre, size, scores = x.split((2, 2, 1 + CLASSES), 4)
    grid = torch.from_numpy(np.random.default_rng(0).random(centre.shape, np.float32))
    return torch.cat([(centre * 2 + grid) * 8, (size * 2) ** 2 * grid, scores], 4).flatten(1, 3)


def doubled(x):
    return nn.functional.interpolate(x, scale_factor=2)


def network(name):
    if name.startswith("yolov"):
        return Yolo(name[5] == "8", name[6], name[8:]), 3
    if name == "conv5x5":
        return nn.Sequential(*(nn.Conv2d(132, 132, 5, padding=2) for _ in range(64))), 132
    if name == "mobilenetv1_025":
        return timm.models.efficientnet._gen_mobilenet_v1("mobilenetv1_100", 0.25), 3
    return timm.create_model(name), 3


def main():
    warnings.simplefilter("ignore")
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    timings = tomllib.loads(Path(__file__).with_name("timings.toml").read_text(encoding="utf-8"))
    for key in timings["families"]:
        name, _, size = key.partition("@")
        sides = [int(side) for side in (size or "224").split("x")]
        if not (path := folder / f"{key}.onnx").exists():
            model, channels = network(name)
            image = torch.zeros(1, channels, sides[0], sides[-1])
            torch.onnx.export(model.eval(), (image,), path, opset_version=17, dynamo=False)


if __name__ == "__main__":
    main()
