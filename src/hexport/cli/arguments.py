"""The commands and their options."""

import argparse
import contextlib
import math
import re
from argparse import SUPPRESS
from collections.abc import Callable
from typing import Any

from hexport import __version__
from hexport.backend.socs import DEFAULT_SOC

_EPILOG = """\
exit codes: 0 done, 1 a check failed, 2 bad input, 3 cannot lower or load, 4 device trouble

example: hexport lower hf:microsoft/resnet-50 --soc "Snapdragon 8 Gen 3" -o resnet.pte"""


def _input_range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, limits = text.partition("=")
    low, _, high = limits.partition(":")
    try:
        return name.strip(), (float(low), float(high))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like positions=0:4095") from None


def _named(kind: Any, example: str) -> Callable[[str], tuple[str, Any]]:
    def parse(text: str) -> tuple[str, Any]:
        name, _, value = text.rpartition("=")
        with contextlib.suppress(ValueError):
            if name.strip():
                return name.strip(), kind(value)
        raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")

    return parse


def _share(text: str) -> float:
    return float(text.rstrip("%")) / 100 if text.endswith("%") else float(text)


def _positive(kind: Any, separators: str, example: str, most: int = 64) -> Callable[[str], Any]:
    def parse(text: str) -> list[Any]:
        with contextlib.suppress(ValueError):
            found = [kind(part) for part in re.split(f"[{separators}]", text)]
            if len(found) <= most and all(0 < number < math.inf for number in found):
                return found
        raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")

    return parse


def _count(text: str) -> int:
    return int(_positive(int, ",", "100", most=1)(text)[0])


def _dynamic_axis(text: str) -> tuple[int, ...]:
    if not (found := re.fullmatch(r"(\d+):(\d+)=(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0:1=512")
    return tuple(map(int, found.groups()))


def _table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names: dict[str, Any] = {"type": lambda text: re.split(r"\s*,\s*", text), "default": []}
    add(
        "--columns", metavar="NAME[,NAME]", help="of a table's texts, by heading or from 1", **names
    )
    add("--label-column", metavar="NAME", help="of its labels (default: label, score, ...)")


def _measure_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--measure", help="top-k, cosine, rank, masks, words or perplexity (default: by the model)")
    aim = {"action": "append", "default": [], "type": _named(_share, "top1_agreement=99%")}
    add("--aim", metavar="FIGURE=VALUE", help="fail short of this; auto searches for it", **aim)  # type: ignore[arg-type]
    add("--limit", type=_count, metavar="N", help="evaluate only the first so many")


def _shape_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("inputs").add_argument
    add("--processor", metavar="NAME", help="prepare files as this transformers model does")
    lengths: dict[str, Any] = {"type": _positive(float, ",", "32,64,128"), "default": []}
    add("--length", metavar="N[,N]", help="tokens, or seconds; several make buckets", **lengths)
    sides: dict[str, Any] = {"type": _positive(int, "xX,", "224 or 192x256", most=2), "default": []}
    add("--image-size", metavar="H[xW]", help="default: the processor's", **sides)
    add("--pixel-input", action="store_true", help="take uint8 pixels, and normalize on the NPU")
    for name in ("mean", "std"):
        add(f"--{name}", nargs="+", type=float, metavar="X", help="default: the processor's")
    add("--bucket", action="append", default=[], metavar="FILE", help="inputs of another shape")
    add("--padding", nargs="+", type=_number_or_none, metavar="X", help="to fill each to a bucket")
    axis: dict[str, Any] = {"action": "append", "default": [], "type": _dynamic_axis}
    add("--dynamic", metavar="INPUT:AXIS=MOST", help="an axis that varies, on the CPU", **axis)
    _table_arguments(parser)


def _compile_arguments(parser: argparse.ArgumentParser) -> None:
    """Only those that are given are passed on, so the defaults stay in one place."""
    socs = "part number or product name; several, with commas, give a folder (default: %(default)s)"
    parser.add_argument("--soc", default=DEFAULT_SOC, help=socs)
    add = parser.add_argument_group("compile options", argument_default=SUPPRESS).add_argument
    add("--app-qnn", metavar="VERSION", help="fail if an app with this QNN could not load the file")
    add("--performance-mode", metavar="MODE", help="burst, balanced, power_saver, ...")
    add("--vtcm-mb", type=int, metavar="MB", help="on-chip memory to use (default: all)")
    add("--hvx-threads", type=int, metavar="N", help="vector threads to compile for")
    add("--dlbc", action="store_true", help="compress data on its way to and from memory")
    add("--shared-buffer", action="store_true", help="a C++ app passes memory shared with the NPU")
    add("--protection-domain", choices=["unsigned", "signed"])
    add("--profile-level", choices=["off", "basic", "detailed"])
    add("--share-weights", action="store_true", help="store them once; the emulator cannot check")
    add("--share-spill-fill", action="store_true", help="one such buffer for a method's contexts")
    add("--max-context-mb", type=float, metavar="MB", help="shard above this much of weights")
    add("--compile-timeout", type=float, metavar="S", help="when the compiler counts as hung")
    add("--tune", action="store_true", help="compile alternatives, and keep the fastest")
    add("--no-rewrites", dest="rewrites", action="store_false", help="keep the graph's own shape")
    add("--skip-passes", nargs="+", metavar="NAME", help="optional passes to leave out")
    add("--print-passes", action="store_true", help="print the graph after each pass")
    add("--fallback", choices=["xnnpack", "portable"], help="what runs the CPU's part")


def _model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="model.pt2, package.module:factory, hf:NAME, or a name in the zoo")
    add("-i", "--input", nargs="+", metavar="FILE", help="example inputs: tensors, or a real file")
    _compile_arguments(parser)
    add("-p", "--precision", default="fp16", help="fp16, 8a8w, 16a8w, ..., auto, or a recipe.toml")
    add(
        "-c",
        "--calibration",
        metavar="PATH",
        help="images, sound, text or tensors: a file or a folder",
    )
    repeated: dict[str, Any] = {"action": "append", "default": [], "type": _input_range}
    add(
        "--input-range",
        metavar="NAME=LOW:HIGH",
        help="an input's values, by name or position",
        **repeated,
    )
    add("--thorough", action="store_true", help="round weights with GPTQ: slower, more accurate")
    scheme: dict[str, Any] = {"action": "append", "default": [], "type": _named(str, "head=fp16")}
    add("--override", metavar="NAME=SCHEME", help="for a module or an operator", **scheme)
    add("--per-tensor", dest="per_channel", action="store_false", help="one scale for each weight")
    _shape_arguments(parser)
    add("--keep-on-cpu", nargs="+", default=[], metavar="NAME", help="modules or operators")
    add("--html", metavar="FILE", help="write the report as a page, with accuracy by layer")


def _device_arguments(parser: argparse.ArgumentParser, **device: Any) -> None:
    add = parser.add_argument
    add("--device", metavar="SERIAL", **device)
    add("--sdk", metavar="FOLDER", help="Qualcomm's SDK, for Android (default: QNN_SDK_ROOT)")
    add("--runner", metavar="FILE", help="ExecuTorch's qnn_executor_runner (default: qnn-net-run)")
    add("--soc", help="the SoC, if the device does not say")


def _number_or_none(text: str) -> float | None:
    return None if text.lower() == "none" else float(text)


def _lower_llm_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on Hugging Face, or a folder")
    add("-o", "--output", metavar="FILE", help="default: the model's name, with .pte")
    _compile_arguments(parser)
    add("-p", "--precision", default="fp16", help="fp16, 16a8w_kv8, 16a4w_block, ..., or auto")
    add("-c", "--calibration", metavar="PATH", help="text, or sound for a speech model")
    add("--evaluate", metavar="PATH", help="other text, to measure perplexity on")
    _table_arguments(parser)
    add("--context", type=int, help="the longest sequence (default: 1024)")
    add("--chunk", type=int, help="the tokens of a prompt in one call")
    add("--runner", choices=["executorch", "qualcomm"], default="executorch", help="the app's")
    add("--language", help="for Whisper, such as en (default: it detects that)")
    add("--task", help="for Whisper: transcribe or translate")
    limit: dict[str, Any] = {"type": _number_or_none, "default": SUPPRESS, "metavar": "R"}
    add("--max-perplexity-ratio", help="the most to accept beside fp32's, or none", **limit)
    add("--no-verify", dest="verify", action="store_false", help="skip the check on the emulator")


def _generate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file")
    add("prompt", nargs="?")
    add("-i", "--input", metavar="FILE", help="a speech model's sound, or its features")
    add("-n", "--max-new-tokens", type=int, metavar="N", help="default: until the answer ends")
    add("--temperature", type=float, default=0.0, help="default: 0, the likeliest token")
    add("--no-chat", dest="chat", action="store_false", default=None, help="use no chat template")


def parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    about = "PyTorch models on Qualcomm's Hexagon NPU."
    root = argparse.ArgumentParser(
        "hexport", description=about, epilog=_EPILOG, formatter_class=raw
    )
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary, formatter_class=raw)
        parser.epilog = f"example: hexport {name} {example}"
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        return parser

    one_device = {"nargs": "?", "const": "", "help": "use a device over adb; alone, the only one"}
    least: dict[str, Any] = {"type": _number_or_none, "default": SUPPRESS, "metavar": "DB"}
    lower = command("lower", "compile a model to a .pte, and check it", "Conv2dSequential -p 8a8w")
    _model_arguments(lower)
    add = lower.add_argument
    add("-o", "--output", metavar="FILE", help="default: the model's name, with .pte")
    add("--min-sqnr", help="the least accuracy to accept, or none", **least)
    add("--no-verify", dest="verify", action="store_false", help="skip the check on the emulator")
    add("--evaluate", metavar="PATH", help="other data, to set the file beside PyTorch on")
    _measure_arguments(lower)
    add("--aim-data", metavar="PATH", help="to judge --aim on (default: 200 of the calibration's)")
    add("--tradeoff", action="store_true", help="with auto, list cycles beside accuracy")
    add("--strict", action="store_true", help="fail if anything would run on the CPU")
    add("--cycles", action="store_true", help="estimate cycles for a large file, and by layer")
    add("--integer-io", action="store_true", help="take and give quantized integers")
    add("--cpu-copy", action="store_true", help="carry a CPU version too")
    add("--bundle", metavar="FILE", help="also write a test bundle")
    add("--save-recipe", metavar="FILE", help="also write the precision of each part")

    about = "compile a language model for an app's runner, and check it"
    _lower_llm_arguments(command("lower-llm", about, "HuggingFaceTB/SmolLM2-135M-Instruct"))
    _generate_arguments(command("generate", "answer a prompt with such a file", 'a.pte "Hello"'))

    run = command("run", "run a .pte or a bundle, here or on a device", "a.pte -i x.npy -o y.npz")
    add = run.add_argument
    add("file")
    add("-i", "--input", nargs="+", metavar="FILE", help="tensors, or a real file; else noise")
    add("-o", "--output", metavar="FILE", help="write the outputs as .npz")
    add(
        "--expected",
        nargs="+",
        metavar="FILE",
        help="outputs to match; on a device, else the emulator's",
    )
    add("--min-sqnr", help="the least agreement to accept (default: 20), or none", **least)
    add("--method", help="default: forward, or the only one")
    add("--iterations", type=int, default=10, help="timed runs on a device (default: %(default)s)")
    add("--timeout", type=float, default=120, help="seconds on a device (default: %(default)s)")
    _table_arguments(run)
    _device_arguments(run, **one_device)

    about = "set a saved file beside PyTorch, here or on a device"
    evaluate = command("evaluate", about, "resnet-50.pte photos/ --aim top1_agreement=0.99")
    add = evaluate.add_argument
    add("file")
    add("data", metavar="PATH", help="images, sound, text or tensors: a file or a folder")
    add("--model", help="as for lower (default: the hf: model that the file was made from)")
    add("--method", help="default: forward, or the only one")
    add("--timeout", type=float, default=120, help="seconds on a device (default: %(default)s)")
    _measure_arguments(evaluate)
    _table_arguments(evaluate)
    _device_arguments(evaluate, **one_device)

    compare = command("compare", "name the first layer unlike PyTorch's", "a.pt2 --html a.html")
    _model_arguments(compare)
    compare.add_argument("--threshold", type=float, metavar="DB", help="default: 30, quantized 12")

    inspect = command("inspect", "describe a .pte, a context binary or a bundle", "model.pte")
    inspect.add_argument("file")

    extract = command("extract", "take the context binaries out of a .pte", "model.pte -o contexts")
    extract.add_argument("file")
    extract.add_argument("-o", "--output", default=".", metavar="FOLDER", help="default: here")

    test = command("test", "run the zoo or test bundles", "--device A B --junit out.xml")
    what = "bundles, folders of them, zoo names or hf: models (default: the zoo)"
    test.add_argument("targets", nargs="*", metavar="NAME", help=what)
    test.add_argument("-p", "--precision", nargs="+", default=["fp16"], help="for what is lowered")
    test.add_argument("-c", "--calibration", metavar="PATH", help="an hf: model's data")
    test.add_argument("--length", metavar="N[,N]", help="as for lower")
    test.add_argument("--image-size", metavar="H[xW]", help="as for lower")
    test.add_argument("--junit", metavar="FILE", help="write JUnit XML")
    _device_arguments(test, nargs="*", help="devices to share the work; alone, all of them")

    doctor = command("doctor", "check this machine and a device", "--device --full --sdk ~/qairt")
    _device_arguments(doctor, **one_device)
    add = doctor.add_argument
    add("--full", action="store_true", help="also run a set of files there, and write a report")
    add("-o", "--output", default="hexport-doctor.json", metavar="FILE", help="that report")
    return root
