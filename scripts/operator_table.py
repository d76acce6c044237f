"""Writes the tables of docs/operators.md and docs/socs.md from the source.

python scripts/operator_table.py
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from hexport.backend import SOCS, Role
from hexport.backend.compile.process import has_fp16
from hexport.backend.frontend import lowerings
from hexport.backend.frontend.registry import LOWERINGS

DOCS = Path(__file__).resolve().parents[1] / "docs"
_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *body = (f"| {' | '.join(map(str, row))} |\n" for row in (headings, *rows))
    return "".join([head, "|---" * len(headings) + "|\n", *body])


def _listed(overloads: dict[str, list[str]]) -> str:
    return ", ".join(
        f"`{name}`" + ("" if found == ["default"] else f" ({', '.join(sorted(found))})")
        for name, found in sorted(overloads.items(), key=lambda item: item[0].lstrip("_"))
    )


def operator_table() -> str:
    """The built-in lowerings, by the file that they are in and by role."""
    groups: dict[tuple[str, Role], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for target, lowering in LOWERINGS.items():
        function = getattr(lowering.function, "func", lowering.function)  # It may be a partial.
        package, _, family = function.__module__.rpartition(".")
        if package == lowerings.__name__:
            name, _, overload = str(target).removeprefix("aten.").rpartition(".")
            groups[family, lowering.role][name].append(overload)
    count = sum(len(found) for group in groups.values() for found in group.values())
    rows = [
        (family, role.value, _listed(groups[family, role]))
        for family in sorted({family for family, _ in groups})
        for role in Role
        if (family, role) in groups
    ]
    table = _table(("Family", "When quantized", "Operators"), rows)
    return f"{count} overloads have a lowering.\n\n{table}"


def soc_table() -> str:
    return _table(
        ("SoC", "Product", "QNN id", "HTP", "VTCM (MB)", "fp16"),
        (
            (s.name, s.product, s.id, f"V{s.arch}", s.vtcm_mb, "yes" if has_fp16(s) else "no")
            for s in SOCS
        ),
    )


TABLES: dict[str, Callable[[], str]] = {"operators.md": operator_table, "socs.md": soc_table}


def current(page: str) -> str:
    """The page as it should be."""
    return _GENERATED.sub(lambda _: TABLES[page](), (DOCS / page).read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in TABLES:
        (DOCS / page).write_text(current(page), encoding="utf-8")
