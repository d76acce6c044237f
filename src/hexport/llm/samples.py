"""Inputs for a contract's methods, recorded while it runs in PyTorch."""

from collections.abc import Iterable, Sequence
from typing import Any

from hexport.backend.errors import InvalidInputError
from hexport.llm.contract import Calls, Contract
from hexport.llm.seq2seq_runner import Seq2SeqRunner
from hexport.runtime import language

_LONGEST_ANSWER = 24


def _record(contract: Contract, *conversations: Sequence[Sequence[int]]) -> Calls:
    calls: Calls = {}
    for turns in conversations:
        ongoing = contract.conversation(contract.eagerly(calls))
        for tokens in turns:
            ongoing.feed(tokens)
    contract.forget()
    return calls


def examples(contract: Contract, tokens: Sequence[int]) -> Calls:
    """Each method's call is at position 0, where many models have their largest values."""
    filled = (list(tokens) * contract.chunk)[: contract.chunk]
    return _record(contract, [filled], [tokens[:1]])


def of_passage(contract: Contract, tokens: Sequence[int]) -> Calls:
    """A few, for the tensors that the teacher lacks. The example is the first token throughout."""
    firsts = [[tokens[0]] * contract.chunk], [tokens[:1]]
    return _record(contract, *firsts, [tokens[:-1][: contract.chunk], tokens[-1:]])


def of_answers(contract: Seq2SeqRunner, sources: Any) -> Calls:
    """The encoder's inputs, and the decoder's while it answers each of them."""
    if not isinstance(sources, Iterable):
        raise InvalidInputError("Quantizing needs calibration=: inputs like the encoder's own.")
    calls: Calls = {}
    for source in [sources] if isinstance(sources, str) or hasattr(sources, "shape") else sources:
        ongoing, token = contract.conversation(contract.eagerly(calls), source), contract.start
        for _ in range(min(_LONGEST_ANSWER, ongoing.context)):
            token = int(ongoing.feed([token]).argmax())
            if token in contract.constants.get(language.ENDS, ()):
                break
    contract.forget()
    if not calls:
        raise InvalidInputError("The calibration data is empty.")
    return calls
