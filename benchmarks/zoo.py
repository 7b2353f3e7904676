"""Export small models of many architectures, with both PyTorch exporters, to try the rules on.

    python benchmarks/zoo.py FOLDER [NAME...]

It needs torch, transformers, timm and onnxscript, and no network: the weights are random. Each
model lands in FOLDER/NAME-EXPORTER/ with model.onnx and inputs.npz.
"""

import contextlib
import io
import sys
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
import transformers as tf
from torch import nn
from torch.nn import functional

TEXT = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"intermediate_size": 256, "vocab_size": 500}
VISION = {name: size for name, size in TEXT.items() if name != "vocab_size"}


class Call(nn.Module):
    """Some modules, and a function of them and the inputs."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def tokens(length=24):
    mask = torch.ones(1, length, dtype=torch.long)
    mask[:, -3:] = 0
    return torch.randint(3, 400, (1, length)), mask


def text(kind, **changes):
    model = getattr(tf, f"{kind}Model")(getattr(tf, f"{kind}Config")(**TEXT | changes))
    return Call(lambda m, ids, mask: m(ids, attention_mask=mask)[0], model), tokens()


def vision(kind, size=64, **settings):
    model = getattr(tf, f"{kind}Model")(getattr(tf, f"{kind}Config")(**settings))
    return Call(lambda m, image: m(image)[0], model), (torch.randn(1, 3, size, size),)


def timm_model(name, size=96, **settings):
    # timm imports torchvision, which these models never call.
    parts = ("", ".ops", ".ops.misc", ".datasets", ".transforms", ".transforms.functional")
    custom_ops = {f"torchvision{part}": MagicMock() for part in parts}
    custom_ops["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    sys.modules.update(custom_ops)
    import timm

    for stand_in in custom_ops:
        del sys.modules[stand_in]
    return timm.create_model(name, num_classes=10, **settings), (torch.randn(1, 3, size, size),)


def decoder_step():
    """One token of a grouped-query, rotary decoder, with its key and value cache."""
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, num_key_value_heads=2))

    def step(m, ids, mask, position, *past):
        cache = tf.DynamicCache.from_legacy_cache(list(zip(past[::2], past[1::2])))
        out = m(ids, attention_mask=mask, position_ids=position, past_key_values=cache)
        return out.logits, *(t for layer in out.past_key_values.to_legacy_cache() for t in layer)

    cache = [torch.randn(1, 2, 15, 32) for _ in range(4)]
    first = torch.tensor([[7]]), torch.ones(1, 16, dtype=torch.long), torch.tensor([[15]])
    return Call(step, model), (*first, *cache)


def t5():
    config = tf.T5Config(vocab_size=500, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4)

    def both(m, ids, mask, target):
        return m(ids, attention_mask=mask, decoder_input_ids=target, use_cache=False)[0]

    return Call(both, tf.T5Model(config)), (*tokens(), tokens(9)[0])


def wav2vec2():
    config = tf.Wav2Vec2Config(**TEXT, conv_dim=(64,) * 7, num_conv_pos_embeddings=32)
    return Call(lambda m, wave: m(wave)[0], tf.Wav2Vec2Model(config)), (torch.randn(1, 8000),)


def conformer():
    config = tf.Wav2Vec2ConformerConfig(**TEXT, conv_dim=(64,) * 7, conv_depthwise_kernel_size=15)
    model = tf.Wav2Vec2ConformerModel(config)
    return Call(lambda m, wave: m(wave)[0], model), (torch.randn(1, 8000),)


def recurrent(kind, **settings):
    layers = nn.Conv1d(40, 64, 3, padding=1), kind(64, 48, batch_first=True, **settings)
    head = nn.Linear(48 * (1 + settings.get("bidirectional", False)), 12)

    def tag(conv, cell, linear, x):
        return linear(cell(conv(x).relu().transpose(1, 2))[0]).log_softmax(-1)

    return Call(tag, *layers, head), (torch.randn(2 if kind is nn.LSTM else 1, 40, 20),)


def unet(mode):
    def block(inputs, outputs):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(conv, nn.GroupNorm(8, outputs), nn.SiLU())

    def forward(first, down, attention, up, last, x):
        skip = first(x)
        low = down(functional.avg_pool2d(skip, 2))
        flat = low.flatten(2).transpose(1, 2)
        low = low + attention(flat, flat, flat)[0].transpose(1, 2).reshape(low.shape)
        high = functional.interpolate(low, scale_factor=2.0, **mode)
        return last(up(torch.cat([high, skip], 1)))

    attention = nn.MultiheadAttention(64, 4, batch_first=True)
    parts = block(3, 32), block(32, 64), attention, block(96, 32), nn.Conv2d(32, 3, 1)
    return Call(forward, *parts), (torch.randn(1, 3, 32, 32),)


def deformable():
    """A decoder layer that samples two levels at four points for each head."""

    def forward(stem, value, offsets, weights, out, image, query):
        fine = stem(image)
        points = offsets(query).view(1, 20, 4, 2, 4, 2).mul(0.5).tanh()
        sampled = []
        for level, features in enumerate((fine, functional.max_pool2d(fine, 2))):
            values = value(features.flatten(2).transpose(1, 2)).view(1, -1, 4, 16)
            values = values.flatten(2).transpose(1, 2).reshape(4, 16, *features.shape[2:])
            grid = points[:, :, :, level].transpose(1, 2).flatten(0, 1)
            sampled.append(functional.grid_sample(values, grid, align_corners=False))
        shares = weights(query).view(1, 20, 4, 8).softmax(-1).transpose(1, 2).reshape(4, 1, 20, 8)
        mixed = (torch.stack(sampled, -2).flatten(-2) * shares).sum(-1)
        return out(mixed.view(1, 64, 20).transpose(1, 2))

    stem = nn.Sequential(nn.Conv2d(3, 64, 4, 4), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1))
    linear = [nn.Linear(64, size) for size in (64, 64, 32, 64)]
    return Call(forward, stem, *linear), (torch.randn(1, 3, 64, 64), torch.randn(1, 20, 64))


def upscaler():
    layers = [nn.ReflectionPad2d(2), nn.Conv2d(3, 32, 5), nn.InstanceNorm2d(32, affine=True)]
    layers += [nn.PReLU(32), nn.PixelUnshuffle(2), nn.Conv2d(128, 128, 3, padding=2, dilation=2)]
    layers += [nn.Mish(), nn.PixelShuffle(2), nn.ConvTranspose2d(32, 8, 5, 3, 1), nn.ELU()]
    return nn.Sequential(*layers, nn.Conv2d(8, 3, 3)), (torch.randn(1, 3, 24, 24),)


def vocoder():
    layers = [
        nn.Conv1d(20, 64, 7, padding=3),
        nn.LeakyReLU(0.1),
        nn.ConvTranspose1d(64, 32, 10, 5, 3),
    ]
    layers += [nn.GLU(1), nn.Conv1d(16, 16, 3, padding=81, dilation=81), nn.Softplus()]
    layers += [nn.AvgPool1d(3, 1, 1, count_include_pad=False), nn.Conv1d(16, 1, 7), nn.Tanh()]
    return nn.Sequential(*layers), (torch.randn(1, 20, 50),)


SWIN = {"image_size": 64, "embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
MODELS = {
    "bert": lambda: text("Bert"),
    "distilbert": lambda: text("DistilBert", hidden_dim=256),
    "deberta": lambda: text("DebertaV2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "mpnet": lambda: text("MPNet"),
    "llama": lambda: text("Llama", num_key_value_heads=2, use_cache=False),
    "gptj": lambda: text("GPTJ", rotary_dim=16, use_cache=False),
    "neox": lambda: text("GPTNeoX", use_cache=False),
    "gemma2": lambda: text("Gemma2", num_key_value_heads=1, head_dim=32, use_cache=False),
    "decoder-step": decoder_step,
    "t5": t5,
    "swin": lambda: vision("Swin", **SWIN),
    "swinv2": lambda: vision("Swinv2", **SWIN),
    "beit": lambda: vision("Beit", **VISION, image_size=64, use_relative_position_bias=True),
    "convnext": lambda: vision("ConvNext", hidden_sizes=[32, 64, 96, 128], depths=[1] * 4),
    "segformer": lambda: vision("Segformer", depths=[1] * 4),
    "mobilevit": lambda: vision("MobileViT", 128, hidden_sizes=[64, 80, 96]),
    "maxvit": lambda: timm_model("maxvit_pico_rw_256", 128, img_size=128),
    "levit": lambda: timm_model("levit_128s", 224),
    "efficientvit": lambda: timm_model("efficientvit_b0"),
    "mixer": lambda: timm_model("mixer_s32_224", 224),
    "regnet": lambda: timm_model("regnety_002"),
    "resnest": lambda: timm_model("resnest14d"),
    "wav2vec2": wav2vec2,
    "conformer": conformer,
    "gru": lambda: recurrent(nn.GRU, num_layers=2, bidirectional=True),
    "lstm": lambda: recurrent(nn.LSTM),
    "unet": lambda: unet({"mode": "bilinear", "align_corners": True}),
    "deformable": deformable,
    "upscaler": upscaler,
    "vocoder": vocoder,
}


def export(name, folder):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    with torch.no_grad():  # Fresh biases are zero and scales one, which would hide mistakes.
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter += 0.05 * torch.randn_like(parameter)
    names = [f"input{index}" for index in range(len(inputs))]
    for exporter, opset in (("torchscript", 17), ("dynamo", 20)):
        home = folder / f"{name}-{exporter}"
        home.mkdir(parents=True, exist_ok=True)
        options = {"opset_version": opset, "dynamo": exporter == "dynamo", "input_names": names}
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                torch.onnx.export(model.eval(), inputs, home / "model.onnx", **options)
        except Exception as error:
            print(f"{home.name}: torch cannot export it: {str(error)[:80]}")
            continue
        np.savez(home / "inputs.npz", **{key: x.numpy() for key, x in zip(names, inputs)})
        print(home.name, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for wanted in sys.argv[2:] or MODELS:
        export(wanted, Path(sys.argv[1]))
