import gzip
import json
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from hf_calib.errors import InputError
from hf_calib.io import limits, opening
from hf_calib.io.files import read_lines, read_table
from hf_calib.io.flags import UTF_8
from hf_calib.io.images import open_image
from hf_calib.io.inputs import open_inputs
from hf_calib.io.prediction_files import read_predictions

FAULTS = Path(__file__).parents[1] / "fixtures" / "faults"
READERS = {
    "training": lambda path: read_table(path, [{"text": ["text"]}]),
    "predict": lambda path: open_inputs(path, ["text"], False, "text", UTF_8),
    "report": read_predictions,
}
WRITERS = {
    "a.csv, line 3": lambda frame, path: frame.to_csv(path, index=False),
    "a.tsv, line 3": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "a.jsonl, line 2": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.json, item 2": lambda frame, path: frame.to_json(path, orient="records"),
    "a.parquet, row 2": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("place", WRITERS)
def test_a_long_cell(tmp_path, reader, place):
    frame = pd.DataFrame({"text": ["a", "a" * (limits.MOST_IN_A_CELL + 1)], "label": [0, 1], "probability": 0.5})
    WRITERS[place](frame, path := tmp_path / place.partition(",")[0])
    with pytest.raises(InputError, match=f"{place}: a cell has more than 10,000,000 characters"):
        READERS[reader](path)


@pytest.mark.parametrize("reader", READERS)
def test_nesting(tmp_path, reader):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a", "more": json.loads("[" * 110 + "]" * 110)}))
    for path in (FAULTS / "deep.jsonl.gz", tmp_path / "a.jsonl"):
        with pytest.raises(InputError, match=r"line \d+: it is nested more than 100 levels"):
            READERS[reader](path)


def test_a_long_line(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "MOST_IN_A_LINE", 1000)
    (tmp_path / "a.txt").write_text("a\n" + "b" * 1001)
    with pytest.raises(InputError, match="line 2 has more than 1,000 characters"):
        read_lines(tmp_path / "a.txt")


def test_what_unpacks_to_too_much(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_ALWAYS_UNPACKED", 10**6)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a" * 3_000_000))
    np.savez_compressed(tmp_path / "a.npz", labels=np.zeros(10**6, int))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", "a" * 3_000_000)
    for name in ("a.csv.gz", "a.npz", "a.xlsx"):
        with pytest.raises(InputError, match=f"{name} unpacks to over 1 MB and over 200 times its size"):
            read_predictions(tmp_path / name)


def test_a_stray_cell_in_a_sheets_far_corner(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "text", 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"row 1,048,576: .* more than 30,000,000 cells"):
        READERS["predict"](tmp_path / "a.xlsx")


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    with pytest.raises(InputError, match=r"big\.png has more than 120,000,000 pixels"):
        open_image({"bytes": png}, "big.png")
