"""Runs .pte files on ExecuTorch's stock C++ runtime, in a process that never imports hexport."""

import gc
import os
import pickle
import sys

import torch

# Before any file loads Qualcomm's library, or the runner's tokenizer crashes in `std::regex`.
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer
from executorch.runtime import Runtime

programs = {}


def load(name, data):
    program = Runtime.get().load_program(data)
    for method in program.method_names:
        program.load_method(method)
    programs[name] = program


def run(name, method, inputs):
    return programs[name].load_method(method).execute(inputs)


def run_on_arrays(name, method, inputs):
    """PyTorch cannot pickle uint16."""
    return [x.numpy() for x in run(name, method, list(map(torch.from_numpy, inputs)))]


def run_as_module(data, calls):
    """As an app's `Module` does it, which gives each method memory of its own."""
    module = _load_for_executorch_from_buffer(data)
    return [module.run_method(method, inputs) for method, inputs in calls]


def converse(path, tokenizer, turns):
    """On the runner that an Android app has. A turn is a prompt and a count, or None to reset."""
    runner, answers = TextLLMRunner(path, tokenizer), []
    for turn in turns:
        if turn is None:
            runner.reset()
            continue
        pieces, settings = [], {"temperature": 0.0, "echo": False, "num_bos": 0}
        try:
            runner.generate(
                turn[0], GenerationConfig(max_new_tokens=turn[1], **settings), pieces.append
            )
        except RuntimeError:
            pieces.append(None)
        answers.append(pieces)
    return answers


def free(name):
    del programs[name]
    gc.collect(0)


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        command, *arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = globals()[command](*arguments)
        except Exception as error:
            answer = RuntimeError(str(error))
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
