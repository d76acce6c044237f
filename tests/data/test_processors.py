"""Images, sound and text become what the model's own processor makes of them."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny_tasks
import torch
import transformers
from PIL import ExifTags, Image
from support import assert_matches
from tiny_tasks import RATE, picture, sentence, tone

from hexport import InvalidInputError
from hexport.data import images, sound, text
from hexport.data.processors import Settings, source_in


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    makers = tiny_tasks.classifier, tiny_tasks.reranker, tiny_tasks.transcriber
    return {make.__name__: make(tmp_path_factory.mktemp("model")) for make in makers}


def test_photos_come_upright_and_in_rgb(tmp_path):
    upright, exif = picture(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey, clear = upright.convert("L"), upright.convert("RGBA")
    clear.putalpha(0)
    cases = {
        "turned.png": (upright.rotate(90, expand=True), {"exif": exif}, upright),
        "grey.png": (grey, {}, grey),
        "deep.tif": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}, grey),
        "print.tif": (upright.convert("CMYK"), {}, upright),
        "clear.png": (clear, {}, Image.new("RGB", upright.size, "white")),
    }
    for name, (stored, options, expected) in cases.items():
        stored.save(tmp_path / name, **options)
        assert np.array_equal(images.read(tmp_path / name), expected.convert("RGB")), name


def test_a_folder_as_it_comes_off_a_camera(names, tmp_path):
    (tmp_path / "Sea bird").mkdir()
    for name in ("IMG_10.PNG", "IMG_9.png", "Sea bird/a.png"):
        picture().save(tmp_path / name)
    for stray in ("Thumbs.db", "._IMG_9.png", "notes.txt"):
        (tmp_path / stray).write_text("no image")
    (tmp_path / "metadata.csv").write_text("file_name,label\nIMG_9.png,Tabby cat\n")
    found = list(images.Images(names["classifier"], Settings()).samples(tmp_path))
    labelled = [(Path(sample.name).name, sample.label) for sample in found]
    assert labelled == [("IMG_9.png", 0), ("IMG_10.PNG", None), ("a.png", 2)]
    own = transformers.AutoImageProcessor.from_pretrained(names["classifier"])
    expected = own(picture(), return_tensors="pt").pixel_values
    assert torch.equal(found[0].inputs["pixel_values"], expected)


def test_an_image_size_and_the_processors_own_statistics(names, tmp_path):
    processor = images.Images(names["classifier"], Settings(sizes=(24, 40)))
    (example,) = processor.examples(tiny_tasks.photos(tmp_path, 1))
    assert example["pixel_values"].shape == (1, 3, 24, 40)
    assert list(processor.pixel_input().std) == [0.2, 0.3, 0.4]


@pytest.mark.parametrize(
    ("kind", "model", "name", "message"),
    [
        (images.Images, "classifier", "a.jpg", "Cannot read the image .*a.jpg: it is damaged"),
        (images.Images, "classifier", "a.doc", "has no images.*jpg"),
        (sound.Sound, "transcriber", "a.m4a", "Cannot read the sound .*a.m4a.*Save it as WAV"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(names, tmp_path, kind, model, name, message):
    (tmp_path / name).write_bytes(b"something else")
    with pytest.raises(InvalidInputError, match=message):
        list(kind(names[model], Settings()).samples(tmp_path))


@pytest.mark.parametrize(("name", "rate"), [("a.WAV", 44_100), ("a.flac", 8_000)])
def test_stereo_at_another_rate(tmp_path, name, rate):
    both = np.stack([tone(0.5, rate) * 1.5, tone(0.5, rate) * 0.5], 1)
    soundfile.write(tmp_path / name, both, rate)
    found = torch.from_numpy(sound.read(tmp_path / name, RATE))
    assert_matches(found, torch.from_numpy(tone(0.5)).float(), db=40)


def test_a_clip_takes_the_shortest_bucket_and_a_long_one_is_split(names, tmp_path):
    tiny_tasks.clips(tmp_path, [0.1, 0.2, 0.6])
    (tmp_path / "2.txt").write_text("ab c")
    found = list(sound.Sound(names["transcriber"], Settings([2000, 4000])).samples(tmp_path))
    assert [x.inputs["input_values"].shape[1] for x in found] == [2000, *[4000] * 4]
    assert [(x.part, x.parts, x.label) for x in found[2:]] == [(n, 3, "ab c") for n in (1, 2, 3)]
    assert sum(x.inputs["input_values"].count_nonzero() for x in found[2:]) == 0.6 * RATE


def _texts(names, path, sizes):
    processor = text.Text(names["reranker"], Settings(sizes))
    processor.fit(path)
    return list(processor.samples(path))


def test_a_pair_is_what_the_tokenizer_makes(names, tmp_path):
    (tmp_path / "a.txt").write_text("who sat\tthe cat sat")
    (found,) = _texts(names, tmp_path / "a.txt", [32, 12])
    tokenizer = transformers.AutoTokenizer.from_pretrained(names["reranker"])
    expected = tokenizer("who sat", "the cat sat", padding="max_length", max_length=12)
    assert {name: x[0].tolist() for name, x in found.inputs.items()} == dict(expected)


def test_no_token_of_a_long_text_is_lost(names, tmp_path):
    (tmp_path / "a.txt").write_text(f"who sat\t{sentence(30)}")
    found = _texts(names, tmp_path / "a.txt", [16])
    decode = transformers.AutoTokenizer.from_pretrained(names["reranker"]).decode
    parts = [decode(x.inputs["input_ids"][0, : x.tokens]).split(" [SEP]") for x in found]
    assert {first for first, _, _ in parts} == {"[CLS] who sat"}
    assert "".join(second for _, second, _ in parts).strip() == sentence(30)
    (tmp_path / "a.txt").write_text(f"{sentence(30)}\tthe cat")
    with pytest.raises(InvalidInputError, match=r"line 1: .*larger --length"):
        _texts(names, tmp_path / "a.txt", [16])
    with pytest.raises(InvalidInputError, match="from 8 to 64 tokens"):
        _texts(names, tmp_path / "a.txt", [65])


def test_the_saved_processor_has_a_version(tmp_path):
    (tmp_path / "hexport.json").write_text('{"version": 1, "model": "hf:a/b", "kind": "text"}')
    assert source_in(tmp_path) == {"model": "hf:a/b", "kind": "text"}
    (tmp_path / "hexport.json").write_text('{"version": 2}')
    with pytest.raises(InvalidInputError, match="newer hexport"):
        source_in(tmp_path)
