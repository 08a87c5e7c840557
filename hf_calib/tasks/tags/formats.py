"""The forms that tagged sentences come in. Each becomes a row with JSON lists of `tokens` and `tags`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any

import regex
from datasets import Dataset

from hf_calib.errors import InputError, needs_extra
from hf_calib.io.delimited import plain_name
from hf_calib.io.formats import FileFormat
from hf_calib.io.json_rows import nested_cell
from hf_calib.io.opening import require_file, suffix_of, text_lines
from hf_calib.io.run_predictions import OTHER_COLUMN

CONLLU_TAG_FIELDS = ("upos", "xpos", "deprel")
WORD = r"(?V1)https?://\S+|\p{Han}|['’]s\b|[@#]?[\w--\p{Han}]+(?:(?:[-.]|['’](?!s\b))[\w--\p{Han}]+)*|\X(?<!\s)"
SPAN_NAMES = ("label", "labels", "entities", "spans")
_SENTENCE_NAME = regex.compile(r"(sentence|sent)(_?(id|idx|no|number|#))?")

Lines = list[tuple[int, list[str]]]


def _as_rows(sentences: Iterable[tuple[Sequence[str], Sequence[str]]]) -> Dataset:
    pairs = [(json.dumps(list(words)), json.dumps(list(tags))) for words, tags in sentences]
    return Dataset.from_dict({"tokens": [words for words, _ in pairs], "tags": [tags for _, tags in pairs]})


def conll_sentences(path: Path, form: FileFormat) -> Iterator[Lines]:
    """Each sentence's lines, numbered and split into their fields. A first column that counts the words is dropped."""
    counted = int(_counts_words(path, form))
    for lines in _blocks(path, form):
        yield [(number, fields[counted:] or fields) for number, fields in lines]


def _counts_words(path: Path, form: FileFormat) -> bool:
    sample = list(islice(_blocks(path, form), 20))
    return any(len(lines) > 1 for lines in sample) and all(
        len(fields) > 2 and fields[0] == str(place) for lines in sample for place, (_, fields) in enumerate(lines, 1)
    )


def _blocks(path: Path, form: FileFormat) -> Iterator[list[tuple[int, list[str]]]]:
    require_file(path)
    sentence: list[tuple[int, list[str]]] = []
    for number, line in enumerate(text_lines(path, form.encoding), 1):
        fields = [field.strip() for field in line.strip("\n").split("\t")] if "\t" in line else line.split()
        # A hash sign may be a word too, but then only its tag follows.
        is_comment = not sentence and line.startswith("# ") and "\t" not in line and ("=" in line or ":" in line)
        if any(fields) and not is_comment and fields[0] != "-DOCSTART-":
            sentence.append((number, [field for field in fields if field]))
        elif sentence:
            yield sentence
            sentence = []
    if sentence:
        yield sentence


def read_conll(path: Path, form: FileFormat, tags_column: str | None = None) -> Dataset:
    """A word and its tag on each line, and a blank line between sentences. The tag is last, unless told otherwise."""
    counted, place = _counts_words(path, form), -1
    if tags_column is not None:
        if not tags_column.isdecimal() or int(tags_column) < 2 + counted:
            raise InputError(f"{path} has no header, so --tags_column is a number: the first column is 1.")
        place = int(tags_column) - 1 - counted

    def tagged(lines: Lines) -> tuple[list[str], list[str]]:
        for number, fields in lines:
            if len(fields) < max(2, place + 1):
                raise InputError(f"{path}, line {number}: {fields[0][:40]!r} is no word with its tag. Give it both.")
            if counted and len(fields) > 2 and tags_column is None:
                raise InputError(
                    f"{path} numbers its words, and has several columns after them. Say which has the tags, as with "
                    "--tags_column 3."
                )
        return [fields[0] for _, fields in lines], [fields[place] for _, fields in lines]

    return _as_rows(map(tagged, conll_sentences(path, form)))


def is_conllu(path: Path, form: FileFormat) -> bool:
    first = next(_blocks(path, form), [(0, [""])])[0][1]
    return suffix_of(path) == ".conllu" or (len(first) == 10 and bool(regex.fullmatch(r"1(-\d+)?", first[0])))


def conllu_sentences(path: Path, form: FileFormat) -> Iterator[list[Any]]:
    """Each sentence's words. The lines for contractions and for empty nodes are none."""
    with needs_extra("tag", f"Reading {path}"):
        import conllu
    for lines in _blocks(path, form):
        try:
            (sentence,) = conllu.parse("\n".join("\t".join(fields) for _, fields in lines))
        except conllu.exceptions.ParseException as error:
            raise InputError(f"{path}, in the sentence from line {lines[0][0]}: {error}. Mend it.") from None
        yield [word for word in sentence if isinstance(word["id"], int)]


def read_conllu(path: Path, form: FileFormat, tags_column: str | None) -> Dataset:
    field = (tags_column or "upos").casefold()
    if field not in CONLLU_TAG_FIELDS:
        raise InputError(f"{path} is CoNLL-U, so --tags_column is upos, xpos or deprel.")
    sentences = conllu_sentences(path, form)
    return _as_rows(
        ([word["form"] for word in words], [word.get(field) or "" for word in words]) for words in sentences
    )


def from_table(rows: Dataset, where: Any) -> Dataset:
    """A table may have a sentence in each row, with lists or with spans of its text; or a word in each row."""
    if not len(rows):
        return rows
    if "spans" in rows.column_names:
        return rows.map(partial(_from_spans, where=where), with_indices=True, remove_columns=["text", "spans"])
    if any(nested_cell(cell) is not None or len(cell.split()) > 1 for cell in rows["tags"] if cell):
        return rows
    keys = [name for name in rows.column_names if _SENTENCE_NAME.fullmatch(plain_name(name.removeprefix(OTHER_COLUMN)))]
    if len(keys) != 1:
        raise InputError(f"{where} has one word in each row. Add a column sentence_id that says which belong together.")
    # Some files name a sentence on its first row only.
    owners: Iterable[str] = accumulate(rows[keys[0]][:], lambda earlier, cell: cell or earlier)
    words = zip(owners, rows["tokens"][:], rows["tags"][:], strict=True)
    sentences = ([word for word in own if word[1]] for _, own in groupby(words, lambda word: word[0]))
    return _as_rows(([word[1] for word in own], [word[2] for word in own]) for own in sentences)


def are_spans(cells: Iterable[Any]) -> bool:
    return any(isinstance(item, list | dict) for cell in cells for item in nested_cell(cell) or ())


def character_spans(cell: Any, where: str) -> list[tuple[int, int, str]]:
    """They count letters, and come as `[start, end, type]` or as objects."""
    spans = []
    try:
        for span in nested_cell(cell or "[]"):
            start, end, name = (
                (span["start"], span["end"], span.get("label", span.get("type"))) if isinstance(span, dict) else span
            )
            spans.append((int(start), int(end), str(name)))
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{where}: write each span as [start, end, type].") from None
    return spans


def _from_spans(row: dict[str, Any], number: int, where: Any) -> dict[str, str]:
    """A word that a span cuts becomes two."""
    text, spans = row["text"] or "", character_spans(row["spans"], f"{where}, row {number + 1:,}")
    tokens, tags, done = [], [], 0
    for start, end, name in [*sorted(spans), (len(text), len(text), "")]:
        if not done <= start <= end <= len(text):
            raise InputError(
                f"{where}, row {number + 1:,}: the span {start} to {end} overlaps another, or lies outside the text."
            )
        before, inside = (regex.findall(WORD, part) for part in (text[done:start], text[start:end]))
        tokens += before + inside
        tags += ["O"] * len(before) + [f"{'I' if place else 'B'}-{name}" for place in range(len(inside))]
        done = end
    return {"tokens": json.dumps(tokens), "tags": json.dumps(tags)}
