"""The options of a delegate, and the flatbuffer in which the stock runtime reads them."""

import json
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import flatbuffers
from flatbuffers.number_types import BoolFlags, Int32Flags

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.flatbuffer import DAMAGE, Table
from hexport.backend.socs import DEFAULT_SOC, MOST_HVX_THREADS, Soc, find_soc, soc_by_id

if TYPE_CHECKING:
    from executorch.exir.backend.compile_spec_schema import CompileSpec

KEY = "qnn_compile_spec"
MAX_CONTEXT_MB = 4095
_FIRST_ARCH_THAT_SHARES = 73
SHARED_BUFFER_NEEDS = (
    "shared_buffer saves a copy only where inputs and outputs are left out of the memory plan, and "
    "a C++ app passes memory from QnnExecuTorchAllocCustomMem for each. Java's Module cannot."
)

PerformanceMode = Literal[
    "default", "sustained_high_performance", "burst", "high_performance", "power_saver",
    "low_power_saver", "high_power_saver", "low_balanced", "balanced",
]  # fmt: skip
ProtectionDomain = Literal["unsigned", "signed"]
ProfileLevel = Literal["off", "basic", "detailed"]

_CHOICES = {
    "performance_mode": typing.get_args(PerformanceMode),
    "protection_domain": typing.get_args(ProtectionDomain),
    "profile_level": typing.get_args(ProfileLevel),
}
_HTP, _FP16, _LOG_ERRORS = 2, 1, 1
# The runtime warns of a second spec, but skips a field that it does not know.
_OUR_SLOT = 47
_OUR_OPTIONS = (
    "rewrites skip_passes print_passes tune share_weights max_context_mb compile_timeout "
    "hvx_threads app_qnn"
)


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `compile_specs`. docs/api.md describes each."""

    soc: Soc
    performance_mode: PerformanceMode = "burst"
    vtcm_mb: int | None = None
    hvx_threads: int | None = None
    dlbc: bool = False
    shared_buffer: bool = False
    protection_domain: ProtectionDomain = "unsigned"
    profile_level: ProfileLevel = "off"
    rewrites: bool = True
    skip_passes: Sequence[str] = ()
    print_passes: bool = False
    tune: bool = False
    share_weights: bool = False
    """Off by default, because Qualcomm's emulator cannot load such a context."""
    share_spill_fill: bool = False
    """Off by default: the stock runtime ties it to the first context that the process loaded."""
    max_context_mb: float = 1024
    compile_timeout: float | None = None
    app_qnn: str | None = None
    spill_fill_bytes: int = 0
    """The buffer that a method's contexts share. hexport sets it."""
    foreign: bool = False
    """The context was made elsewhere, so its inputs are in its own order. hexport sets it."""

    def __post_init__(self) -> None:
        skipped = [self.skip_passes] if isinstance(self.skip_passes, str) else self.skip_passes
        object.__setattr__(self, "skip_passes", tuple(skipped))
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InvalidInputError(
                    f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}."
                )
        if self.vtcm_mb is not None and not 0 < self.vtcm_mb <= self.soc.vtcm_mb:
            raise InvalidInputError(
                f"vtcm_mb must be from 1 to {self.soc.vtcm_mb} on {self.soc.name}, "
                f"not {self.vtcm_mb}."
            )
        most = self.soc.hvx_threads or MOST_HVX_THREADS
        if self.hvx_threads not in (None, *range(1, most + 1)):
            raise InvalidInputError(
                f"hvx_threads must be from 1 to {most} on {self.soc.name}, "
                f"not {self.hvx_threads!r}."
            )
        app = self.app_qnn
        if app is not None and not (isinstance(app, str) and re.fullmatch(r"\d+(\.\d+){1,3}", app)):
            raise InvalidInputError(f'app_qnn must be a version such as "2.37", not {app!r}.')
        if not 0 < self.max_context_mb <= MAX_CONTEXT_MB:
            raise InvalidInputError(f"max_context_mb must be above 0 and at most {MAX_CONTEXT_MB}.")

    @classmethod
    def names(cls) -> list[str]:
        """The options that users set."""
        return [f.name for f in fields(cls) if f.name not in ("soc", "spill_fill_bytes", "foreign")]

    @classmethod
    def create(cls, soc: str | Soc, **options: Any) -> Options:
        if unknown := sorted(options.keys() - cls.names()):
            raise InvalidInputError(f"Unknown option {unknown[0]}. Use {', '.join(cls.names())}.")
        made = cls(find_soc(soc), **options)
        if made.share_weights and made.soc.arch < _FIRST_ARCH_THAT_SHARES:
            raise InvalidInputError(
                f"share_weights needs HTP V{_FIRST_ARCH_THAT_SHARES} or newer, and {made.soc.name} "
                f"has V{made.soc.arch}."
            )
        return made

    @property
    def target(self) -> Soc:
        """The chip, with only as much VTCM, and as many threads, as may be used."""
        threads = self.hvx_threads or self.soc.hvx_threads
        return replace(self.soc, vtcm_mb=self.vtcm_mb or self.soc.vtcm_mb, hvx_threads=threads)

    def to_specs(self) -> list[CompileSpec]:
        # Importing ExecuTorch's compiler takes seconds, which only a writer of specs should pay.
        from executorch.exir.backend.compile_spec_schema import CompileSpec

        builder = flatbuffers.Builder()

        def table(*slots: Any) -> _Offset:
            builder.StartObject(len(slots))
            for slot, value in enumerate(slots):
                if isinstance(value, _Offset):
                    builder.PrependUOffsetTRelativeSlot(slot, value, 0)
                elif value:
                    builder.PrependSlot(BoolFlags if value is True else Int32Flags, slot, value, 0)
            return _Offset(builder.EndObject())

        mode, domain, profile = (c.index(getattr(self, name)) for name, c in _CHOICES.items())
        shares = self.spill_fill_bytes > 0
        htp = table(self.spill_fill_bytes, mode, _FP16, domain, True, self.dlbc, True, shares)
        builder.StartVector(4, 0, 4)
        # The runtime reads the library path and the list of op packages even if they are absent.
        packages, path = table(_Offset(builder.EndVector())), _Offset(builder.CreateString(""))
        soc = table(self.soc.id, table(self.soc.arch, self.target.vtcm_mb))
        stock: list[Any] = [soc, table(_HTP, htp), path, _LOG_ERRORS, False, False, profile]
        stock += [self.shared_buffer, self.foreign, False, None, packages]
        ours = json.dumps({name: getattr(self, name) for name in _OUR_OPTIONS.split()})
        unused = [None] * (_OUR_SLOT - len(stock))
        builder.Finish(table(*stock, *unused, _Offset(builder.CreateString(ours))))
        return [CompileSpec(KEY, bytes(builder.Output()))]

    @classmethod
    def from_specs(cls, specs: Sequence[Any]) -> Options:
        """Reads ours, and those that `executorch.backends.qualcomm` makes."""
        try:
            data = {spec.key: spec.value for spec in specs}[KEY]
            return cls._read(Table(data))
        except (*DAMAGE, AttributeError):
            raise InvalidInputError(
                "These are not compile specs for QNN's HTP. Make them with compile_specs(soc)."
            ) from None

    @classmethod
    def _read(cls, root: Table) -> Options:
        chip, htp = root.required(0), root.required(1).required(1)
        number, core = chip.number(0), chip.required(1)
        arch, vtcm_mb = core.number(0), core.number(1)
        soc = soc_by_id(number, arch, vtcm_mb)
        return cls(
            soc,
            performance_mode=_CHOICES["performance_mode"][htp.number(1)],
            vtcm_mb=vtcm_mb if 0 < vtcm_mb < soc.vtcm_mb else None,
            dlbc=bool(htp.number(5, "Bool")),
            shared_buffer=bool(root.number(7, "Bool")),
            protection_domain=_CHOICES["protection_domain"][htp.number(3)],
            profile_level=_CHOICES["profile_level"][min(root.number(6), 2)],
            spill_fill_bytes=htp.number(0),
            foreign=bool(root.number(8, "Bool")),
            **json.loads(root.text(_OUR_SLOT) or "{}"),
        )


class _Offset(int):
    pass


def compile_specs(soc: str | Soc = DEFAULT_SOC, **options: Any) -> list[CompileSpec]:
    """What `HtpPartitioner` and `to_backend` take. The options are the fields of `Options`."""
    return Options.create(soc, **options).to_specs()
