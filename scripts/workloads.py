"""Pretrained models, with real photographs and text, for the benchmarks.

The photographs are those that scikit-image and scikit-learn ship. The text is Python's language
reference, from the standard library. No held-out input shares a source with calibration.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
import transformers
import wide_models
from sklearn.datasets import load_sample_image

from hexport.test_models import ZOO

CALIBRATION_BATCHES = 16
HELD_OUT = 2
Batch = tuple[torch.Tensor, ...]


@dataclass
class Workload:
    model: torch.nn.Module
    calibration: list[Batch]
    held_out: list[Batch]
    task: str
    """classify, embed or predict: which figure a user would judge it by."""


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any, *names: str, **fixed: Any) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


def _crops(photos: list[Any], count: int, size: int, batch: int) -> list[Batch]:
    chance, crops = random.Random(0), []
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    for number in range(count * batch):
        photo = torch.tensor(np.array(photos[number % len(photos)])) / 255
        side = int(min(photo.shape[:2]) * chance.uniform(0.6, 1))
        top, left = (chance.randint(0, length - side) for length in photo.shape[:2])
        crop = ((photo[top : top + side, left : left + side] - mean) / std).permute(2, 0, 1)
        crops.append(F.interpolate(crop[None], size, mode="bilinear", antialias=True))
    return [(torch.cat(crops[i : i + batch]).contiguous(),) for i in range(0, len(crops), batch)]


def _photographs(size: int, batch: int, held_out: int) -> tuple[list[Batch], list[Batch]]:
    data = skimage.data
    seen = [data.astronaut(), data.coffee(), load_sample_image("china.jpg"), data.rocket()]
    seen += [data.stereo_motorcycle()[0], data.immunohistochemistry()]
    unseen = [data.chelsea(), load_sample_image("flower.jpg")]
    return _crops(seen, CALIBRATION_BATCHES, size, batch), _crops(unseen, held_out, size, batch)


def paragraphs(words: int) -> list[str]:
    found = {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    prose = sorted(p for p in found if len(p.split()) >= words and "::=" not in p and "|" not in p)
    random.Random(0).shuffle(prose)
    return prose


def _vision(
    build: Callable[[], Any], task: str, size: int = 224, batch: int = 1, held_out: int = HELD_OUT
) -> Workload:
    torch.manual_seed(0)
    return Workload(
        FirstOutput(build(), "pixel_values").eval(), *_photographs(size, batch, held_out), task
    )


def _text(
    name: str, task: str, tokens: int = 128, batch: int = 1, held_out: int = HELD_OUT
) -> Workload:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if task == "predict":
        ids = tokenizer(" ".join(paragraphs(40)[:400]), return_tensors="pt").input_ids[0]
        rows = ids[: (CALIBRATION_BATCHES + held_out) * batch * tokens].view(-1, batch, tokens)
        batches = [(row,) for row in rows]
        model = FirstOutput(
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            "input_ids",
            use_cache=False,
        )
    else:
        texts = paragraphs(30)[: (CALIBRATION_BATCHES + held_out) * batch]
        encoded = tokenizer(
            texts, padding="max_length", truncation=True, max_length=tokens, return_tensors="pt"
        )
        batches = list(
            zip(encoded.input_ids.split(batch), encoded.attention_mask.split(batch), strict=True)
        )
        kind = transformers.T5EncoderModel if "t5" in name else transformers.AutoModel
        model = FirstOutput(kind.from_pretrained(name), "input_ids", "attention_mask")
    return Workload(
        model.eval(), batches[:CALIBRATION_BATCHES], batches[CALIBRATION_BATCHES:], task
    )


def _prepared(**settings: Any) -> Workload:
    """The incumbent's best case for MiniLM: int32 ids, and an additive mask of -255."""
    work = _MINILM(**settings)
    for batches in (work.calibration, work.held_out):
        batches[:] = [(ids.int(), (mask[:, None, None] - 1) * 255.0) for ids, mask in batches]
    return work


def _whisper(held_out: int = 1) -> Workload:
    """On noise of varying loudness: no recording ships with the dependencies."""
    name, generator = "openai/whisper-tiny", np.random.default_rng(0)
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    sounds = generator.normal(size=(4 + held_out, 480_000)) * np.sin(np.arange(480_000) / 4e3) / 9
    batches = [
        (features(s, sampling_rate=16_000, return_tensors="pt").input_features,) for s in sounds
    ]
    encoder = transformers.WhisperModel.from_pretrained(name).encoder
    return Workload(
        FirstOutput(encoder, "input_features").eval(), batches[:4], batches[4:], "embed"
    )


def _classifier(name: str) -> Any:
    return transformers.AutoModelForImageClassification.from_pretrained(name)


def _untrained(name: str, **settings: Any) -> Any:
    """For architectures with no weights at hand. Cycles do not depend on the weights' values."""
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings))
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(module.weight)
    return model


def _on_photographs(family: str, **settings: Any) -> Callable[..., Workload]:
    build = partial(_untrained, f"{family}ForImageClassification", **settings)
    return partial(_vision, build, "classify")


def _on_noise(build: Callable[[], Any], *shape: int, held_out: int = 1) -> Workload:
    """Its batch norms are fitted to the noise, so that no signal fades or grows with depth."""
    torch.manual_seed(0)
    model, batches = build(), [(torch.randn(shape),) for _ in range(4 + held_out)]
    model = FirstOutput(model, model.main_input_name) if hasattr(model, "config") else model
    if norms := [each for each in model.eval().modules() if "BatchNorm" in type(each).__name__]:
        for norm in norms:
            norm.train().momentum = 1.0
        with torch.no_grad():
            model(torch.cat([x for (x,) in batches[:2]]))
    return Workload(model.eval(), batches[:4], batches[4:], "embed")


def _stock(name: str, *shape: int, **settings: Any) -> Callable[..., Workload]:
    return partial(_on_noise, partial(_untrained, name, **settings), *shape)


def _vocoder() -> Any:
    """The small HiFi-GAN: 256 samples for each frame."""
    sizes = {"upsample_rates": [8, 8, 2, 2], "upsample_kernel_sizes": [16, 16, 4, 4]}
    model = _untrained("SpeechT5HifiGan", upsample_initial_channel=128, **sizes)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            module.reset_parameters()
    return torch.nn.Sequential(model)


def _from_the_zoo(name: str) -> Workload:
    return Workload(ZOO[name].build(), ZOO[name].calibration(), [], "embed")


_RESNET = partial(_vision, partial(_classifier, "microsoft/resnet-50"), "classify")
_DINO = partial(
    _vision, partial(transformers.AutoModel.from_pretrained, "facebook/dinov2-small"), "embed"
)
_MINILM = partial(_text, "sentence-transformers/all-MiniLM-L6-v2", "embed")

WORKLOADS: dict[str, Callable[..., Workload]] = {
    "resnet50": _RESNET,
    "minilm": _MINILM,
    "minilm-prepared": _prepared,
    "dinov2": _DINO,
    "mobilenetv2": _on_photographs("MobileNetV2"),
    "convnext": _on_photographs("ConvNext", layer_scale_init_value=0.1),
    "swin": _on_photographs("Swin"),
    "whisper": _whisper,
    "distilgpt2": partial(_text, "distilbert/distilgpt2", "predict", tokens=64),
    "distilbert": partial(_text, "distilbert/distilbert-base-uncased", "embed", tokens=64),
    "t5": partial(_text, "google-t5/t5-small", "embed", tokens=64),
    "vit": partial(_vision, partial(_classifier, "google/vit-base-patch16-224"), "classify"),
    "minilm-37": partial(_prepared, tokens=37),
    "minilm-384": partial(_prepared, tokens=384),
    "minilm-x4": partial(_prepared, batch=4),
    "resnet50-160": partial(_RESNET, size=160),
    "resnet50-x4": partial(_RESNET, batch=4),
    "dinov2-154": partial(_DINO, size=154),
    "detector": partial(_on_noise, partial(wide_models.Detector, 640), 1, 3, 640, 640),
    "upscaler": partial(_on_noise, wide_models.upscaler, 1, 3, 360, 640),
    "vocoder": partial(_on_noise, _vocoder, 1, 50, 80),
    "wav2vec2": _stock("Wav2Vec2ForCTC", 1, 56_000, num_hidden_layers=4),
    "efficientnet": _stock(
        "EfficientNetForImageClassification", 1, 3, 224, 224, num_labels=1000,
        width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, image_size=224,
    ),
    "unet": partial(_on_noise, wide_models.UNet, 1, 4, 64, 64),
    "segformer": _stock("SegformerForSemanticSegmentation", 1, 3, 512, 512, num_labels=19),
    "deeplab": _stock(
        "MobileNetV2ForSemanticSegmentation", 1, 3, 513, 513, output_stride=8, num_labels=21
    ),
    "lstm": partial(_on_noise, wide_models.Recurrent, 1, 32, 80),
    "stylizer": partial(_on_noise, wide_models.stylizer, 1, 3, 256, 256),
    "speech-convolutions": partial(_on_noise, wide_models.speech_convolutions, 1, 64, 1000),
    "mobilevit": _stock("MobileViTForImageClassification", 1, 3, 256, 256, num_labels=1000),
}  # fmt: skip
WORKLOADS |= {name: partial(_from_the_zoo, name) for name in ZOO}
