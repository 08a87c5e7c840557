import csv
import json

import pandas as pd
import pytest

from hf_calib.io.files import read_aligned, read_lines, read_table, without_blank_rows

LAYOUT = {"source": ["en"], "target": ["de"]}
PAIRS = [
    ("NA", "null"),
    ("123", "007"),
    ('"Stop," he said', 'Er sagte "Halt'),
    ("one\u2028two", "a;b,c|d"),
    ('"Hi"', "Grüß dich"),
]


def pairs_in(path):
    rows = without_blank_rows(read_table(path, [LAYOUT]), path)
    return list(zip(rows["source"], rows["target"], strict=True))


def aligned(folder, english, german):
    for side, text in (("en", english), ("de", german)):
        (folder / f"train.{side}").write_bytes(text.encode())
    return without_blank_rows(read_aligned(folder / "train", LAYOUT), "train").to_list()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
@pytest.mark.parametrize("extra", [[], [("a\ttab", "two\nlines")]])
def test_as_pandas_and_spreadsheets_save(tmp_path, name, separator, quoting, extra):
    frame = pd.DataFrame(PAIRS + extra, columns=["EN", "De "])
    frame.to_csv(tmp_path / name, sep=separator, quoting=quoting, encoding="utf-8-sig", lineterminator="\r\n")
    assert pairs_in(tmp_path / name) == PAIRS + extra


def test_quotes_in_a_plain_tsv_are_text(tmp_path):
    pairs = [('"open', "x"), ('close"', "y"), *PAIRS]
    (tmp_path / "a.tsv").write_text("en\tde\n" + "".join(f"{en}\t{de}\n" for en, de in pairs), "utf-8")
    assert pairs_in(tmp_path / "a.tsv") == pairs


def test_title_empty_rows_and_spaces_after_commas(tmp_path):
    (tmp_path / "a.csv").write_text('My sentences, 2026\n\nen, de\n\nyes, ja\n,\nno, "nein, nie"\n\n')
    assert pairs_in(tmp_path / "a.csv") == [("yes", "ja"), ("no", "nein, nie")]


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_json_and_parquet(tmp_path, name, nested):
    rows = [{"translation": {"en": en, "de": de}} if nested else {"en": en, "de": de} for en, de in PAIRS]
    if name == "a.parquet":
        pd.DataFrame(rows).to_parquet(tmp_path / name)
    else:
        lines = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        (tmp_path / name).write_text(lines if name == "a.jsonl" else json.dumps(rows, indent=1), "utf-8")
    assert pairs_in(tmp_path / name) == PAIRS


def test_a_bare_json_number_keeps_its_spelling(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"en": 123, "de": 1.50}\n{"en": "x", "de": null}')
    assert pairs_in(tmp_path / "a.jsonl") == [("123", "1.50")]


def test_blank_lines_do_not_shift_aligned_files(tmp_path, caplog):
    assert aligned(tmp_path, "\ufeffa\r\n\r\nc\u2028\tc\r\n\r\nNA", "A\nB\nC\n\nnull\n\n\n") == [
        {"source": "a", "target": "A", "line": 0},
        {"source": "c\u2028\tc", "target": "C", "line": 2},
        {"source": "NA", "target": "null", "line": 4},
    ]
    assert "skipped 1 rows" in caplog.text


def test_aligned_files_of_unequal_length(tmp_path):
    with pytest.raises(ValueError, match=r"train.en has 3 lines but .*train.de has 2 lines"):
        aligned(tmp_path, "a\n\nb\n", "A\nB\n")


def test_running_text_adds_up_to_the_file(tmp_path):
    text = "Title\n\n \nFirst\u2028line\nSecond\n"
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert read_lines(tmp_path / "a.txt")["text"][:] == ["Title\n\n \n", "First\u2028line\n", "Second\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            b"english text,german text\na,b\n",
            "needs the columns 'en' and 'de'. Found: 'english text', 'german text'",
        ),
        ("a.csv", b"french;german\na;b\n", "Found: 'french', 'german'"),
        ("a.csv", b"en,de,EN\na,b,c\n", "More than one column"),
        ("a.csv", b"en,de\na,b\nyes, please,ja\n", "line 3: it has 3 fields"),
        ("a.csv", b'en,de\n"open,b\nc,d\n', "line 2"),
        ("a.tsv", b"en\tde\na\tb\tc\n", "line 2: it has 3 fields"),
        ("a.csv", "en,de\na,Grüße\n".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        ("a.csv", b"\n", "is empty"),
        ("a.jsonl", b'{"en": "a", "de": "b"}\n{"en": "a"}', "line 2 needs the columns"),
        ("a.jsonl", b'{"en": "a", "de": "b"}\n{"en": ', "line 2: Expecting value"),
        ("a.jsonl", b'{"en": ["a"], "de": "b"}', "must be text"),
        ("a.parquet", b"text", "not a readable Parquet"),
        ("a.pkl", b"text", "not of a known kind"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        pairs_in(tmp_path / name)


def test_a_missing_file_lists_those_found(tmp_path):
    (tmp_path / "train.tsv").touch()
    with pytest.raises(ValueError, match=r"No such file: .*train.csv. Found in .*: train.tsv"):
        pairs_in(tmp_path / "train.csv")


def test_a_lone_carriage_return_is_text(tmp_path):
    assert [(row["source"], row["target"]) for row in aligned(tmp_path, "a\rx\nb\n", "A\nB\ry\n")] == [
        ("a\rx", "A"),
        ("b", "B\ry"),
    ]
