from pathlib import Path

import pytest
from hf_calib.recipes import translate
from lxml import etree
from translate.storage.pypo import pofile

from hf_calib.io.bilingual import open_bilingual
from hf_calib.tasks.pairs import read_translations

FAULTS = Path(__file__).parents[1] / "fixtures" / "faults"
CHAIR = "Der Bäcker kauft den alten Stuhl."


def pairs_in(path):
    return read_translations(translate.Options(train_file=str(path)), "en", "de")["train"]


@pytest.mark.parametrize(
    ("name", "kept", "filled"),
    [
        (
            "trados.sdlxliff",
            ["Mein Freund malt die blaue Tür.", CHAIR],
            ["0", "Mein Freund malt die blaue Tür.", "2", CHAIR],
        ),
        ("state_new.xlf", [CHAIR], ["0", "1", CHAIR, "3"]),
        ("two.xlf", [CHAIR], ["0", "1", CHAIR]),
    ],
)
def test_open_segments_are_filled_and_never_trained_on(tmp_path, name, kept, filled):
    assert pairs_in(FAULTS / name)["target"][:] == kept
    file = open_bilingual(FAULTS / name)
    (tmp_path / name).write_bytes(file.filled([(str(number), True) for number in range(len(file.segments))], "de"))
    assert [
        text for target in etree.parse(tmp_path / name).iter("{*}target") for text in target.itertext() if text.strip()
    ] == filled


def test_a_filled_file_of_version_2_names_its_language(tmp_path):
    (path := tmp_path / "a.xlf").write_text((FAULTS / "two.xlf").read_text().replace(' trgLang="de"', ""))
    assert etree.fromstring(open_bilingual(path).filled([("x", True)] * 3, "de")).get("trgLang") == "de"


def test_po_is_filled_with_its_plurals_and_marked_fuzzy_unless_accepted(tmp_path):
    (path := tmp_path / "de.po").write_text(
        'msgid ""\nmsgstr "Language: de\\n"\n\nmsgid "Open"\nmsgstr "Öffnen"\n\nmsgid "Save"\nmsgstr ""\n\n'
        'msgid "%d file"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    )
    answers = [("Auf", True), ("Sichern", False), ("%d Datei", True), ("%d Dateien", True)]
    _, kept, unsure, plural = pofile(open_bilingual(path).filled(answers, "de")).units
    assert [(unit.target, unit.isfuzzy()) for unit in (kept, unsure)] == [("Öffnen", False), ("Sichern", True)]
    assert (plural.target.strings, plural.isfuzzy()) == (["%d Datei", "%d Dateien"], False)


def test_packed_memories_catalogues_and_talks_are_read(tmp_path):
    assert CHAIR in pairs_in(FAULTS / "de-en.tmx.gz")["target"][:]
    assert len(pairs_in(FAULTS / "de.po")) == 3
    for side, text in (("src", "Thanks."), ("trg", "Danke.")):
        (tmp_path / f"talk.{side}").write_text(f"<url>http://example.com/talk</url>\n{text}\n")
    assert pairs_in(tmp_path / "talk")["target"][:] == ["Danke."]


def test_mixed_line_ends_lose_no_message(tmp_path):
    (tmp_path / "de.po").write_bytes((FAULTS / "de.po").read_bytes().replace(b"\n", b"\r\n", 5))
    assert pairs_in(tmp_path / "de.po")[:] == pairs_in(FAULTS / "de.po")[:]
