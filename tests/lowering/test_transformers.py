"""Architectures from `transformers`, in tiny random configurations, and some pretrained."""

import pytest
import torch
import transformers as hf
from support import check, quick
from workloads import WORKLOADS, FirstOutput

INDEX_CAST = ("_to_dim_order_copy",)
BLOCK = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
TEXT = BLOCK | {"vocab_size": 100}
PATCHES = BLOCK | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}


def text():
    return {
        "input_ids": torch.randint(3, 100, (2, 19)),
        "attention_mask": (torch.arange(19) < torch.tensor([[19], [12]])).long(),
    }


def image(size=32):
    return {"pixel_values": torch.randn(1, 3, size, size)}


ARCHITECTURES = {
    "ResNet": (RESNET, image),
    "RegNet": (RESNET | {"groups_width": 8}, image),
    "ConvNext": (
        {
            "hidden_sizes": [16, 32],
            "depths": [1, 1],
            "num_stages": 2,
            "layer_scale_init_value": 0.5,
        },
        image,
    ),
    "MobileNetV1": ({"depth_multiplier": 0.25}, lambda: image(64)),
    "ViT": (PATCHES, image),
    "Dinov2": (PATCHES, lambda: image(48)),
    "Swin": (
        {
            "image_size": 32,
            "patch_size": 2,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 2],
            "window_size": 4,
        },
        image,
    ),
    "Segformer": (
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "hidden_sizes": [16, 32],
            "sr_ratios": [2, 1],
            "num_attention_heads": [1, 2],
        },
        image,
    ),
    "CLIPVision": (PATCHES, image),
    "Yolos": (BLOCK | {"image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 5}, image),
    "Detr": (
        SEQ2SEQ
        | {"backbone_config": hf.ResNetConfig(**RESNET, out_features=["stage2"]), "num_queries": 5},
        image,
    ),
    "Bert": (TEXT, text),
    "Roberta": (TEXT, text),
    "MPNet": (TEXT, text),
    "DebertaV2": (TEXT, text),
    "T5Encoder": (
        {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4},
        text,
    ),
    "GPT2": (TEXT | {"use_cache": False}, text),
    "Llama": (TEXT | {"num_key_value_heads": 2, "use_cache": False}, text),
    "Qwen3": (TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}, text),
    "Bart": (
        SEQ2SEQ | {"vocab_size": 100, "use_cache": False},
        lambda: text() | {"decoder_input_ids": torch.randint(3, 100, (2, 5))},
    ),
    "Whisper": (
        SEQ2SEQ
        | {
            "num_mel_bins": 16,
            "max_source_positions": 20,
            "vocab_size": 100,
            "pad_token_id": 0,
            "use_cache": False,
        },
        lambda: {
            "input_features": torch.randn(1, 16, 40),
            "decoder_input_ids": torch.randint(100, (1, 4)),
        },
    ),
    "Wav2Vec2": (
        BLOCK
        | {
            "conv_dim": [16, 16],
            "conv_stride": [5, 2],
            "conv_kernel": [10, 3],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
        },
        lambda: {"input_values": torch.randn(1, 400)},
    ),
}


def build(name):
    settings, draw = ARCHITECTURES[name]
    kind, inputs = getattr(hf, f"{name}Model"), draw()
    model = kind(kind.config_class(**settings))
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):  # Untrained, some fade to nothing within layers.
            torch.nn.init.kaiming_normal_(module.weight)
    return FirstOutput(model, *inputs).eval(), tuple(inputs.values())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_delegate(name):
    check(*build(name), db=35)


@pytest.mark.parametrize("route", ["transform_and_lower", "to_edge"])
@pytest.mark.parametrize(
    "name",
    [
        n if n in ("Bert", "Llama") else pytest.param(n, marks=pytest.mark.slow)
        for n in ARCHITECTURES
    ],
)
def test_one_delegate_through_executorch(name, route, request):
    if (name, route) == ("GPT2", "to_edge"):
        why = "to_edge fails before any back end is called: its attention leaves other strides"
        request.applymarker(pytest.mark.xfail(raises=ValueError, reason=why))
    check(*build(name), route=route, db=35)


@pytest.mark.parametrize("route", quick(1, ["lower", "transform_and_lower"]))
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_delegate_quantized(name, route):
    check(*build(name), "16a8w", route, db=20)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "precision", "route", "db"),
    [
        ("resnet50", "8a8w", "lower", 26),
        ("minilm", "16a8w", "lower", 28),
        slow("resnet50", "8a8w", "transform_and_lower", 20),
        slow("minilm", "16a8w", "transform_and_lower", 20),
        slow("resnet50", "16a8w", "lower", 30),
        slow("dinov2", "16a8w", "lower", 25),
        *(
            slow(name, "fp16", route, 35)
            for name in ("resnet50", "minilm")
            for route in ("lower", "transform_and_lower")
        ),
        *(slow(name, "fp16", "lower", 35) for name in ("distilgpt2", "t5")),
        *(slow(name, "fp16", "lower", 40) for name in ("dinov2", "whisper")),
    ],
)
@pytest.mark.slow
def test_pretrained(name, precision, route, db):
    work = WORKLOADS[name]()
    check(
        work.model,
        work.held_out[0],
        precision,
        route,
        db,
        on_cpu=INDEX_CAST,
        calibration=work.calibration,
    )
