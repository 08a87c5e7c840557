"""A table as people save it gives the clean file's result in training, `report`, `predict` and `check` alike."""

import csv
import gzip
import json
import uuid
import zipfile
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_calib.cli import main
from hf_calib.errors import InputError
from hf_calib.io.files import read_table
from hf_calib.io.tables import open_table
from hf_calib.io.writing import write_rows
from hf_calib.tasks.class_data import read_labelled_texts
from hf_calib.tasks.options import TextClassifierOptions

FAULTS = Path(__file__).parents[1] / "fixtures" / "faults"
HEADER = ["subject", "text", "label", "predicted", "confidence"]
ROWS = [
    [
        f"s{row}",
        f"{'abc'[row % 3]} k {'l' * (1 + row % 2)}",
        ("billing", "login", "refund")[row % 3],
        "login",
        0.5 + row / 32,
    ]
    for row in range(12)
]
LAYOUT = [{"text": ["text"], "label": ["label"]}]


def delimited(lines, mark=",", encoding="utf-8"):
    def write(path):
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=mark).writerows(lines)

    return write


def workbook(lines):
    def write(path):
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(path)

    return write


FRAME = pd.DataFrame(ROWS, columns=HEADER)
VARIANTS = {
    "semicolons.csv": delimited([HEADER, *ROWS], ";", "utf-8-sig"),
    "tabs.tsv.gz": delimited([HEADER, *ROWS], "\t"),
    "capitals.csv": delimited([[name.upper() for name in HEADER], *ROWS]),
    "title.csv": delimited([["Ticket export"], [], HEADER, *ROWS]),
    "excel's title.csv": delimited([["Ticket export", "March", "", "", ""], [""] * 5, HEADER, *ROWS]),
    "empty rows.csv": delimited([[""] * 5, HEADER, *ROWS[:4], [""] * 5, *ROWS[4:], []]),
    "plain.xlsx": workbook([HEADER, *ROWS]),
    "title and margin.xlsx": workbook([[], [None, "Export"], [], *([None, *line] for line in (HEADER, *ROWS))]),
    "index.csv": FRAME.to_csv,
    "lines.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "array.json": lambda path: FRAME.to_json(path, orient="records"),
    "table.parquet": FRAME.to_parquet,
}


@pytest.fixture(scope="module")
def model(tickets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    flags = f"--model_name_or_path {tickets}/base --train_file {tickets}/train.csv --output_dir {folder}/run"
    main(f"classify-text {flags} --max_steps 30 --learning_rate 0.02 --max_error 0.4 --use_cpu".split())
    return folder / "run"


def predicted(model, path, suffix=".jsonl"):
    main(
        [
            "predict",
            str(model),
            str(path),
            "--output",
            str(output := path.with_name(f"out{suffix}")),
            "--overwrite",
            "--output_prefix",
            "new_",
        ]
    )
    return output


@pytest.mark.parametrize("name", VARIANTS)
def test_every_command_reads_it_as_the_clean_file(model, run, tmp_path, name):
    def results(path):
        trained = read_labelled_texts(TextClassifierOptions(train_file=str(path))).tables["train"]
        answers = pd.read_json(predicted(model, path), lines=True).dropna(subset="new_prediction")
        checked = run("check", model, path)
        return (
            [trained[role][:] for role in ("text", "label")],
            run("report", path)["metrics"],
            answers.new_confidence.round(5).tolist(),
            [checked[key] for key in ("labelled", "labelled_accepted", "error")],
        )

    delimited([HEADER, *ROWS])(tmp_path / "clean.csv")
    VARIANTS[name](tmp_path / name)
    assert results(tmp_path / name) == results(tmp_path / "clean.csv")


def test_a_row_that_could_be_the_header_is_not_guessed_at(model, tmp_path):
    delimited([["body", "kind"], ["a k", "mail"], ["b k", "text"], ["c k", "mail"]])(tmp_path / "a.csv")
    with pytest.raises(SystemExit, match="could be the header"):
        predicted(model, tmp_path / "a.csv")


def test_a_workbooks_cells_come_back_as_they_came(model, tmp_path):
    cells = ["a k", 12.5, 42, datetime(2024, 3, 1), datetime(2024, 3, 1, 9, 30), True, "00042", "#N/A", "=B2*2"]
    workbook([["text", *"bcdefghi"], cells])(path := tmp_path / "a.xlsx")
    (book := openpyxl.load_workbook(path)).active["C2"].number_format = "00000"
    book.save(path)
    written = openpyxl.load_workbook(predicted(model, path, ".xlsx")).active[2]
    assert [cell.value for cell in written[:9]] == cells
    assert (written[2].number_format, written[8].data_type) == ("00000", "s")
    row = pq.read_table(predicted(model, path, ".parquet")).to_pylist()[0]
    assert [*row.values()][:9] == [*cells[:3], date(2024, 3, 1), *cells[4:]]


def test_what_excel_leaves_in_a_workbook(tmp_path):
    workbook([["text", "label"], ["a_x000D_b", "x"], ["c", "#N/A"]])(path := tmp_path / "a.xlsx")
    assert read_table(path, LAYOUT)[:] == {"text": ["a\rb", "c"], "label": ["x", ""]}
    with zipfile.ZipFile(path) as usual, zipfile.ZipFile(tmp_path / "strict.xlsx", "w") as strict:
        for name in usual.namelist():
            content = usual.read(name).replace(
                b"schemas.openxmlformats.org/spreadsheetml/2006", b"purl.oclc.org/ooxml/spreadsheetml"
            )
            strict.writestr(name, content.replace(b'patternType="gray125"', b'patternType="odd"'))
    assert read_table(tmp_path / "strict.xlsx", LAYOUT)["text"][:] == ["a\rb", "c"]
    for name, count in (("formatted.xlsx", 2), ("far.xlsx", 1)):
        assert len([*open_table(FAULTS / name, any, verbatim=True).rows()]) == count
    with pytest.raises(InputError, match=r"formulas without values, such as =A2"):
        read_table(FAULTS / "typed.xlsx", [{"text": ["text"]}])


def test_parquets_rarer_types_are_read_and_written_back(model, tmp_path):
    table = pa.table(
        {
            "text": pa.array(["a k", "b k"], pa.string_view()),
            "label": [1.0, float("nan")],
            "id": pa.array([uuid.UUID(int=7).bytes] * 2, pa.uuid()),
            "price": [Decimal("1.50"), None],
            "extras": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
            "tools": pa.array(['[{"name": "f"}]', None], pa.json_()),
            "at": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC")),
        }
    )
    pq.write_table(table, path := tmp_path / "a.parquet")
    first, second = read_table(path, LAYOUT, keeps_others=True)
    assert (first["label"], second["label"]) == ("1", None)
    others = [first[f"column.{name}"] for name in ("id", "price", "extras", "tools")]
    assert others == [str(uuid.UUID(int=7)), "1.50", '{"k": 1}', '[{"name": "f"}]']
    names = [name for name in table.column_names if name != "label"]
    assert pq.read_table(predicted(model, path, ".parquet"), columns=names).equals(pq.read_table(path, columns=names))
    assert openpyxl.load_workbook(predicted(model, path, ".xlsx")).active["D2"].value == 1.5


def test_label_studios_choices_are_labels():
    options = TextClassifierOptions(train_file=str(FAULTS / "label_studio.csv"), label_column="topic")
    data = read_labelled_texts(options)
    assert data.class_names == ["boat", "chair"]
    assert [*map(json.loads, data.tables["train"]["label"][:2])] == [["boat", "chair"], ["chair"]]


# A leading sign or = may get an apostrophe in CSV, so that no spreadsheet runs it.
TEXTS = st.text(st.sampled_from("ab É中😀\"',;|\t\n0.\\_x"), max_size=8).map(lambda text: f"a{text}z")
TYPED = [st.integers(-(10**14), 10**14), st.integers(-999, 999).map(lambda number: number / 8), st.booleans(), TEXTS]
DATES = st.dates(date(1901, 1, 1), date(2200, 1, 1))


@settings(derandomize=True, max_examples=40, deadline=None)
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
@given(st.data())
def test_a_random_table_survives_each_format(tmp_path_factory, suffix, data):
    kinds = {".csv": [TEXTS], ".tsv": [TEXTS], ".jsonl": TYPED}.get(suffix, [*TYPED, DATES])
    columns = {f"c{place}": kind for place, kind in enumerate(data.draw(st.lists(st.sampled_from(kinds), max_size=3)))}
    rows = data.draw(st.lists(st.fixed_dictionaries({"text": TEXTS, "more": TEXTS} | columns), min_size=1, max_size=5))
    write_rows(path := tmp_path_factory.mktemp("table") / f"a{suffix}", pa.Table.from_pylist(rows).schema, [rows])
    table = open_table(path, lambda names: "text" in names, verbatim=True)
    assert [dict(zip(table.header, row.cells, strict=True)) for row in table.rows()] == rows
