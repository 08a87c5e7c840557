import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_calib.tasks.documents import Document, lost_markup, maskings, respelled
from hf_calib.tasks.rules import loses_sentence

PARTS = ["A dog runs.", "Dr. Li sits!", " ", "\n", "\r\n\r\n", "<b>", "</b>", "{name}", "%s ", "- ", "12", "狗在跑。"]
TEXTS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=12).map("".join)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(TEXTS)
def test_nothing_of_a_text_is_lost_between_its_sentences(text):
    document = Document.of(text, "en")
    assert (
        "".join(gap + sentence for gap, sentence in zip(document.gaps, [*document.sentences, ""], strict=True)) == text
    )
    if any(letter in text for letter in "Ai狗"):
        assert not any("\n" in sentence for sentence in document.sentences)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(TEXTS)
def test_markup_comes_back_from_its_stand_ins(text):
    for way in maskings(text):
        assert not {*"<{%"} & {*way.text}
        assert way.restored(way.text) == text
        assert "".join(respelled([way.text[:3], way.text[3:]], text)) == text


def test_the_layout_stays():
    document = Document.of("<p>Dr. Li sits. He reads.</p>\n\n  A dog runs.\n", "en")
    assert document.sentences == ["Dr. Li sits.", "He reads.", "A dog runs."]
    assert document.with_translations(["Eins.", "Zwei.", "Drei."]) == "<p>Eins. Zwei.</p>\n\n  Drei.\n"
    assert Document.of("狗在跑。猫在睡。", "zh").with_translations(["One.", "Two."]) == "One. Two."


@pytest.mark.parametrize(
    ("source", "output", "lost"),
    [
        ("Hi {name}, <b>save</b>", "<b>Sichern</b>, {name}", ""),
        ("Hi {name}", "Hallo name", "{name}"),
        ("<b>save</b>", "</b>sichern<b>", "</b>"),
        ("%s has %d", "%d hat %s", "%s"),
        ("100% sure", "100 % sicher", ""),
    ],
)
def test_lost_markup(source, output, lost):
    assert lost_markup(source, output) == lost


def test_a_sentence_that_was_not_split_off_may_not_be_dropped():
    source = "People admire a work of art. A busy mall has paper lanterns."
    assert loses_sentence(source, "Die Menschen bewundern ein Kunstwerk.")
    assert not loses_sentence(source, "Leute bewundern Kunst. Ein Markt hat Laternen.")
    assert not loses_sentence("We met Mr. Li.", "Wir trafen Herrn Li.")
