"""Reads a .pte in place. ExecuTorch's own reader takes seconds to import, and copies weights."""

import enum
import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import checksum
from hexport.backend.formats.blob import Bytes
from hexport.backend.formats.flatbuffer import DAMAGE, Table

MAX_WORKING_BYTES = 16 * 2**30
"""The most memory that a method may ask for, for one tensor or for all."""

SHARED_BUFFER = 2
"""The buffer in which ExecuTorch puts the state that a file's methods share."""

_IDENTIFIER = b"ET12"
EXTENDED_HEADER = struct.Struct("<4sIQQ")  # Magic, length, program size, where segments start.
_DTYPES = {
    0: ("uint8", 1), 1: ("int8", 1), 2: ("int16", 2), 3: ("int32", 4), 4: ("int64", 8),
    5: ("float16", 2), 6: ("float32", 4), 7: ("float64", 8), 9: ("complex64", 8),
    10: ("complex128", 16), 11: ("bool", 1),
    15: ("bfloat16", 2), 27: ("uint16", 2), 28: ("uint32", 4),
}  # fmt: skip


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int, ...]
    """Upper bounds, if it is dynamic."""
    nbytes: int
    dim_order: tuple[int, ...]
    dynamic: bool
    place: tuple[int, int] | None
    """Which of the method's buffers holds it, and at what offset."""
    data: memoryview | None
    """A constant's value, or what a buffer starts from."""


class Indices(tuple[int, ...]):
    """A list whose items are other values of the method; -1 stands for None."""

    __slots__ = ()


class Step(enum.IntEnum):
    KERNEL = 1
    DELEGATE = 2
    MOVE = 3
    JUMP_IF_FALSE = 4
    FREE = 5


class Instruction(NamedTuple):
    step: Step
    subject: int
    """The operator, the delegate, or the value that is read."""
    arguments: tuple[int, ...]


class Spec(NamedTuple):
    key: str
    value: bytes


@dataclass(frozen=True)
class Delegate:
    backend: str
    data: memoryview
    location: tuple[int, int]
    """Delegates of one location share their bytes."""
    specs: list[Spec]


@dataclass(frozen=True)
class MethodSpec:
    values: list[Any]
    inputs: list[int]
    outputs: list[int]
    instructions: list[Instruction]
    operators: list[tuple[str, str]]
    delegates: list[Delegate]
    buffer_sizes: list[int]
    structures: tuple[str, str]
    """How the inputs and the outputs nest, as PyTorch's JSON for a tree."""

    @property
    def changed_inputs(self) -> list[int]:
        """The positions of the inputs that the method writes to."""
        calls = (call for call in self.instructions if call.step == Step.KERNEL and call.arguments)
        written = {c.arguments[0] for c in calls if self.operators[c.subject][0].endswith("_")}
        return [position for position, index in enumerate(self.inputs) if index in written]

    @property
    def ends(self) -> list[Any]:
        return [self.values[index] for index in (*self.inputs, *self.outputs)]

    @property
    def has_state(self) -> bool:
        """Whether a call can leave something for the next, outside its delegates."""
        tensors = (value for value in self.values if isinstance(value, TensorSpec))
        return self.shares_state or any(each.place and each.data is not None for each in tensors)

    @property
    def shares_state(self) -> bool:
        return len(self.buffer_sizes) == SHARED_BUFFER + 1

    @property
    def kernels(self) -> list[str]:
        """The operators that run on the CPU, in order."""
        calls = (self.operators[i.subject] for i in self.instructions if i.step == Step.KERNEL)
        return [f"{name}.{overload}" if overload else name for name, overload in calls]


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.root = Table(data)
        magic, _, _, base = EXTENDED_HEADER.unpack_from(data, 8)
        self.segments = []
        for segment in self.root.tables(4) if magic == b"eh00" else ():
            start, size = base + segment.number(0, "Uint64"), segment.number(1, "Uint64")
            _require(not size or start + size <= len(data), "it is cut short")
            self.segments.append(data[start : start + size])
        self.allowance = len(data)  # Tables that overlap could else describe far more than this.

    def listed(self, table: Table, slot: int, dtype: str = "int32") -> list[Any]:
        items = table.array(slot, dtype)
        self.allowance -= len(items)
        _require(self.allowance >= 0, "its lists overlap")
        return items.tolist()

    def tables(self, table: Table, slot: int) -> list[Table]:
        self.listed(table, slot)
        return table.tables(slot)

    def _stored(self, tensor: Table, index: int, planned: bool) -> memoryview:
        extra = tensor.table(9)
        where = self.root.table(5)
        if planned:
            where = self.root.tables(6)[extra.number(0, "Uint64") if extra else 0]
        if where is None or not len(where.array(1, "uint64")):
            return self.root.tables(2)[index].array(0, "uint8").data
        return self.segments[where.number(0, "Uint32")][int(where.array(1, "uint64")[index]) :]

    def tensor(self, table: Table) -> TensorSpec:
        dtype, width = _DTYPES[table.number(0, "Int8")]
        shape, order = tuple(self.listed(table, 2)), tuple(self.listed(table, 3, "uint8"))
        _require(len(shape) <= 16 and min(shape, default=0) >= 0, "a shape is impossible")
        _require(sorted(order) == list(range(len(shape))), "a tensor's axes are out of order")
        nbytes, place, data = math.prod(shape) * width, None, None
        _require(nbytes <= MAX_WORKING_BYTES, "a tensor is larger than 16 GiB")
        if memory := table.table(6):
            buffer, low, high = (memory.number(slot, "Uint32") for slot in range(3))
            place = buffer, low | high << 32
        extra = table.table(9)
        if extra and extra.number(2, "Int8"):
            raise InvalidInputError(
                "Its weights are in a separate file, which hexport cannot read."
            )
        if nbytes and (index := table.number(5, "Uint32")):
            data = self._stored(table, index, place is not None)[:nbytes]
            _require(len(data) == nbytes, "a constant is cut short")
        return TensorSpec(dtype, shape, nbytes, order, bool(table.number(8, "Int8")), place, data)

    def value(self, entry: Table) -> Any:
        kind = entry.number(0, "Uint8")
        if kind <= 1:
            return None
        table = entry.required(1)
        readers: dict[int, Any] = {
            2: lambda: table.number(0, "Int64"),
            3: lambda: bool(table.number(0, "Bool")),
            4: lambda: float(table.number(0, "Float64")),
            5: lambda: self.tensor(table),
            6: lambda: bytes(self.listed(table, 0, "uint8")).decode(),
            7: lambda: Indices(self.listed(table, 0, "int64")),
            8: lambda: self.listed(table, 0, "float64"),
            9: lambda: self.listed(table, 0, "bool"),
            10: lambda: Indices(self.listed(table, 0)),
            11: lambda: Indices(self.listed(table, 0)),
        }
        return readers[kind]()

    def instruction(self, entry: Table) -> Instruction:
        step, table = Step(entry.number(0, "Uint8")), entry.required(1)
        arguments = self.listed(table, 1) if step <= Step.DELEGATE else [table.number(1)]
        return Instruction(step, table.number(0), tuple(arguments))

    def delegate(self, table: Table) -> Delegate:
        reference = table.required(1)
        in_segment, index = location = reference.number(0, "Int8"), reference.number(1, "Uint32")
        inline = None if in_segment else self.root.tables(3)[index].array(0, "uint8").data
        data = self.segments[index] if inline is None else inline
        specs = [Spec(s.text(0), bytes(self.listed(s, 1, "uint8"))) for s in self.tables(table, 2)]
        return Delegate(table.text(0), data, location, specs)

    def method(self, plan: Table) -> MethodSpec:
        nesting, chains = plan.table(1), self.tables(plan, 5)
        return MethodSpec(
            [self.value(entry) for entry in self.tables(plan, 2)],
            self.listed(plan, 3),
            self.listed(plan, 4),
            [self.instruction(entry) for chain in chains for entry in self.tables(chain, 2)],
            [(operator.text(0), operator.text(1)) for operator in self.tables(plan, 6)],
            [self.delegate(delegate) for delegate in self.tables(plan, 7)],
            self.listed(plan, 8, "int64"),
            (nesting.text(0), nesting.text(1)) if nesting else ("", ""),
        )


def _check_references(method: MethodSpec) -> None:
    values, sizes = method.values, method.buffer_sizes
    _require(
        min(sizes, default=0) >= 0 and sum(sizes) <= MAX_WORKING_BYTES, "it asks for over 16 GiB"
    )
    used = [*method.inputs, *method.outputs]
    for value in values:
        if isinstance(value, Indices):
            used += [index for index in value if index != -1]
        if isinstance(value, TensorSpec) and value.place:
            _require(value.place[1] + value.nbytes <= sizes[value.place[0]], "a tensor has no room")
    for step, subject, arguments in method.instructions:
        named: dict[Step, Any] = {Step.KERNEL: method.operators, Step.DELEGATE: method.delegates}
        subjects = named.get(step, values)
        _require(0 <= subject < len(subjects), "an instruction names nothing")
        if step == Step.JUMP_IF_FALSE:
            _require(0 <= arguments[0] <= len(method.instructions), "a jump leads nowhere")
        else:
            used += arguments
    _require(all(0 <= index < len(values) for index in used), "it names a value that it lacks")


def is_pte(data: Bytes) -> bool:
    return bytes(data[4:8]) == _IDENTIFIER


def read(data: Bytes) -> dict[str, MethodSpec]:
    """The file's methods, by name."""
    if not is_pte(data):
        raise InvalidInputError("This is no .pte file: it lacks ExecuTorch's mark, ET12.")
    try:
        reader = _Reader(checksum.verified(data))
        methods = {plan.text(0): reader.method(plan) for plan in reader.tables(reader.root, 1)}
        _require(bool(methods), "it has no methods")
        sharing = [m.buffer_sizes for m in methods.values() if m.shares_state]
        for sizes in sharing:  # See `requiring_shared_state`.
            sizes[SHARED_BUFFER] = max(each[SHARED_BUFFER] for each in sharing)
        for method in methods.values():
            _check_references(method)
    except InvalidInputError:
        raise
    except DAMAGE as error:
        raise InvalidInputError(f"The .pte file is damaged: {error}.") from None
    return methods
