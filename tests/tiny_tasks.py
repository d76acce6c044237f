"""Tiny random `transformers` models with their processors, and model-written files for them."""

import json

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image
from tiny_llms import scaled

WORDS = "the a cat dog bird sat ran flew on over mat wall sky red old who what where".split()
CLASSES = ["tabby, tabby cat", "dog", "sea_bird", "ant", "bee", "cow", "eel"]
RATE = 16_000
_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def _saved(folder, model, *parts):
    for part in (scaled(model), *parts):
        part.save_pretrained(folder)
    return str(folder)


def classifier(folder):
    stages = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**stages, id2label=dict(enumerate(CLASSES)))
    normal = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **normal)
    return _saved(folder, transformers.ResNetForImageClassification(config), processor)


def reranker(folder):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"vocab_size": len(tokens), "max_position_embeddings": 64, "intermediate_size": 32}
    config = transformers.BertConfig(**_ENCODER, **sizes, num_labels=1)
    tokenizer = transformers.BertTokenizer({token: n for n, token in enumerate(tokens)})
    return _saved(folder, transformers.BertForSequenceClassification(config), tokenizer)


def transcriber(folder):
    letters = {letter: n for n, letter in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABC"])}
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps(letters))
    stages = {"conv_dim": [8, 8], "conv_stride": [10, 8], "conv_kernel": [10, 8]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        **_ENCODER, **stages, **positions, vocab_size=len(letters), intermediate_size=32
    )
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    extractor = transformers.Wav2Vec2FeatureExtractor()
    return _saved(folder, transformers.Wav2Vec2ForCTC(config), tokenizer, extractor)


def picture(seed=0, size=(48, 40)):
    patches = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize(size)


def photos(folder, count=12, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(first, first + count):
        picture(number).save(folder / f"photo {number}.png")
    return folder


def tone(seconds, rate=RATE, pitch=300):
    time = np.arange(round(seconds * rate)) / rate
    return 0.3 * np.sin(2 * np.pi * pitch * time * (1 + 4 * time))


def clips(folder, lengths):
    folder.mkdir(exist_ok=True)
    for number, seconds in enumerate(lengths):
        soundfile.write(folder / f"{number}.wav", tone(seconds, pitch=200 + 90 * number), RATE)
    return folder


def sentence(count, seed=0):
    picks = torch.randint(len(WORDS), [count], generator=torch.Generator().manual_seed(seed))
    return " ".join(WORDS[pick] for pick in picks)
