"""The manual: its examples run, its links resolve, and its tables match the source."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import operator_table
import pytest

import hexport
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.registry import LOWERINGS
from hexport.cli import arguments
from hexport.lowering.request import Request
from hexport.quantizer import SCHEMES

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


def blocks(page, language):
    """Each is padded, so that a traceback has the page's own line numbers."""
    return [
        "\n" * PAGES[page].count("\n", 0, block.start(3)) + block[3]
        for block in BLOCK.finditer(PAGES[page])
        if block[2] == language and not block[1]
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, before = {"__name__": __name__}, dict(LOWERINGS)
    try:
        for block in blocks(page, "python"):
            exec(compile(block, ROOT / page, "exec"), namespace)
    finally:
        LOWERINGS.clear()
        LOWERINGS.update(before)


def test_the_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("hexport ")]
    assert commands
    for command in commands:
        arguments.parser().parse_args(command[1:])


def test_the_recipe_loads(tmp_path):
    (text,) = blocks("docs/quantization.md", "toml")
    (tmp_path / "recipe.toml").write_text(text)
    assert hexport.Recipe.load(tmp_path / "recipe.toml").overrides


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", PAGES[page])):
        file, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / file if file else ROOT / page).resolve()
        assert target.exists(), link
        assert not anchor or anchor in anchors(str(target.relative_to(ROOT))), link


def test_the_readme_lists_every_page():
    assert not [page for page in PAGES.keys() - {"README.md"} if page not in PAGES["README.md"]]


def test_every_option_and_scheme_has_a_row():
    options = [*(field.name for field in fields(Request)), *Options.names()]
    for page, names in (("docs/api.md", options), ("docs/quantization.md", SCHEMES)):
        assert not [name for name in names if f"\n| `{name}` |" not in PAGES[page]]


@pytest.mark.parametrize("page", operator_table.TABLES)
def test_the_generated_tables_are_current(page):
    assert PAGES[f"docs/{page}"] == operator_table.current(page), "Run scripts/operator_table.py."
