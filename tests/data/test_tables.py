"""Text as people save it gives the same rows as clean text."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hexport import InvalidInputError
from hexport.data import tables

PAIRS = [(["who sat", "the cat, on a mat"], "1"), (["où", 'a "red" wall; old'], "0")]


@pytest.fixture
def read(tmp_path):
    def read(name, text, *columns, **label):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return [(row.texts, row.label) for row in tables.rows(tmp_path / name, columns, **label)]

    return read


COMMAS = 'query,passage,label\nwho sat,"the cat, on a mat",1\noù,"a ""red"" wall; old",0\n'
SEMICOLONS = 'Query;Passage;Label\nwho sat;the cat, on a mat;1\noù;"a ""red"" wall; old";0\n'


@pytest.mark.parametrize(
    "text",
    [
        COMMAS,
        SEMICOLONS,
        "\ufeff" + COMMAS.replace("\n", "\r\n"),
        COMMAS.replace("\n", "\r"),
        "sep=;\n" + SEMICOLONS,
        "Results for May\n\n" + SEMICOLONS + ";;\n\n",
        COMMAS.replace("\n", ",\n"),
        COMMAS.replace("\noù", "\nquery,passage,label\noù"),
        'label,id,passage,query\n1,7,"the cat, on a mat",who sat\n0,8,"a ""red"" wall; old",où',
    ],
)
def test_a_table_as_programs_save_it(read, text):
    assert read("pairs.CSV", text) == PAIRS


def test_lines_and_json_lines(read):
    assert read("a.txt", "\ufeffone, two\r\n\r\n three \r\nq\tp") == [
        (["one, two"], None), (["three"], None), (["q", "p"], None),
    ]  # fmt: skip
    lines = (json.dumps({"passage": p, "Query": q, "label": n}) for (q, p), n in PAIRS)
    assert read("a.jsonl", "\n\n".join(lines)) == PAIRS
    assert read("b.jsonl", '["q", "p"]') == [(["q", "p"], None)]
    assert read("c.jsonl", '"alone"') == [(["alone"], None)]


def test_one_column_keeps_its_commas_and_its_first_line(read):
    lines = ["the cat sat", "a dog, an old one, ran", "birds flew"]
    assert read("a.csv", "\n".join(lines)) == [([line], None) for line in lines]


def test_columns_by_name_or_number(read):
    table = "Title,Main Part,Stars\nab,cd,5\n"
    assert read("a.csv", table, "main part", label="Stars") == [(["cd"], "5")]
    assert read("b.csv", "ab,cd,ef\n", "3", "1") == [(["ef", "ab"], None)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "ab,cd,ef\ngh,ij,kl\n", "not clear which hold the text.*--columns"),
        ("a.csv", "text,label\nab,1\ncd,2\nef, gh,3\n", "line 4 has 3 cells"),
        ("a.csv", "text,label\nab,1\n,2\n", "line 3 has no text"),
        ("a.txt", "é".encode("latin-1"), "not UTF-8"),
        ("a.txt", "hello".encode("utf-16"), "not UTF-8"),
        ("a.txt", "a\tb\tc", "line 1 has 3 texts"),
        ("a.jsonl", '{"text": "a"}\n{"text":', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"other": "b"}', "line 2 has no column 'text'"),
    ],
)
def test_what_cannot_be_read_names_the_file_and_the_cause(read, name, text, message):
    with pytest.raises(InvalidInputError, match=f"{name}.*{message}"):
        read(name, text)


_TEXTS = st.text("ab é,;|\t\n\"'", min_size=1, max_size=12).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(_TEXTS, _TEXTS), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path, pairs, delimiter):
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("query", "passage"), *pairs])
    assert [tuple(row.texts) for row in tables.rows(tmp_path / "a.csv")] == pairs
