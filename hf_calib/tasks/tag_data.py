"""Sentences with a tag for each word: read from any usual form, brought to one scheme, and cut into windows."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import regex
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from hf_calib.data.text import special_tokens_around
from hf_calib.errors import InputError, needs_extra
from hf_calib.io import files
from hf_calib.io.columns import TAG_NAMES, TEXT_NAMES, TOKEN_NAMES, LastResort, Layout, names_for
from hf_calib.io.delimited import plain_name
from hf_calib.io.flags import FileFormat
from hf_calib.io.inputs import Inputs, one_column
from hf_calib.io.labels import check_one_spelling, class_key, match_classes, spelling
from hf_calib.io.opening import require_file, suffix_of, text_lines
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import is_table, nested_cell
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.metrics.entities import Span, spans_of
from hf_calib.tasks.options import RecipeOptions
from hf_calib.tasks.splits import Splits, check_not_empty, in_three, read_splits, sample_file, tokenised
from hf_calib.types import Cell, Cells

logger = logging.getLogger(__name__)

CONLLU_TAG_FIELDS = ("upos", "xpos", "deprel")
WORD = r"(?V1)https?://\S+|\p{Han}|['’]s\b|[@#]?[\w--\p{Han}]+(?:(?:[-.]|['’](?!s\b))[\w--\p{Han}]+)*|\X(?<!\s)"
SPAN_NAMES = ("label", "labels", "entities", "spans")
_SENTENCE_NAME = regex.compile(r"(sentence|sent)(_?(id|idx|no|number|#))?")

Lines = list[tuple[int, list[str]]]
TAGGED_SAMPLE_NAME = "the bundled sample of tagged sentences (model-written and model-labelled)"
MOST_TAGS = 1000
_AS_BIO = {"B": "B", "S": "B", "U": "B", "I": "I", "E": "I", "L": "I", "M": "I"}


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


def conllu_sentences(path: Path, form: FileFormat) -> Iterator[list[Cell]]:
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


def from_table(rows: Dataset, where: str | Path) -> Dataset:
    """A table may have a sentence in each row, with lists or with spans of its text; or a word in each row."""
    column = "spans" if "spans" in rows.column_names else "tags"
    if len(rows) and "-1" in rows[column][:]:  # A row that is still to be labelled.
        rows = rows.filter(lambda row: row[column] != "-1")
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


def are_spans(cells: Iterable[Cell]) -> bool:
    return any(isinstance(item, list | dict) for cell in cells for item in nested_cell(cell) or ())


def character_spans(cell: Cell, where: str) -> list[tuple[int, int, str]]:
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


def _from_spans(row: Cells, number: int, where: str | Path) -> dict[str, str]:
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


def as_tagged(rows: Dataset, where: str, tag_names: Sequence[str] | None) -> Dataset:
    """With lists of `tokens` and `tags`, and the sentence as `text`. Numbers become the `tag_names` that they count."""
    are_numbers = _are_numbers(map(_items, rows["tags"]))

    def converted(row: dict[str, str], number: int) -> Cells:
        tokens, tags = (_items(row[name]) for name in ("tokens", "tags"))
        sentence = f"{where}, sentence {number + 1:,}"
        check_a_tag_for_each_word(tokens, tags, sentence)
        tags = _named(tags, sentence, are_numbers, tag_names)
        words = ["_".join(str(token).split()) or "_" for token in tokens]
        return {"tokens": words, "tags": tags, "text": " ".join(words)}

    return rows.map(converted, with_indices=True, remove_columns=["tokens", "tags"]).filter(
        lambda row: bool(row["text"])
    )


def check_a_tag_for_each_word(words: Sequence[Cell], tags: Sequence[Cell], where: str) -> None:
    if len(words) != len(tags):
        raise InputError(f"{where} has {len(words)} words and {len(tags)} tags. Mend it.")


def _are_numbers(sentences: Iterable[list[Cell]]) -> bool:
    return all(class_key(tag).lstrip("-").isdecimal() for tags in sentences for tag in tags)


def _named(items: list[Cell], where: str, are_numbers: bool, tag_names: Sequence[str] | None) -> list[str]:
    tags = [class_key(tag) if isinstance(tag, int | float) else spelling(tag) for tag in items]
    if unfit := [tag for tag in tags if not tag or tag.startswith("[") or re.fullmatch(r"-\d+", tag)]:
        raise InputError(
            f"{where} has {unfit[0]!r} in place of a tag. Tag every word, or leave the sentence or its split out."
        )
    if not tags or not are_numbers:
        return tags
    if tag_names is None or max(map(int, tags)) >= len(tag_names):
        raise InputError(
            f"{where} has the number {max(map(int, tags))} as a tag. Say what each number stands for, in order: "
            "--tag_names O B-PER I-PER and so on."
        )
    return [tag_names[int(tag)] for tag in tags]


def tags_as_in_training(cells: Sequence[Cell], where: str, tag_names: Sequence[str] | None) -> list[list[str]]:
    """Each cell's tags, named and in one scheme."""
    listed = [_items(cell) for cell in cells]
    are_numbers = _are_numbers(listed)
    sentences = [
        _named(items, f"{where}, sentence {number:,}", are_numbers, tag_names) for number, items in enumerate(listed, 1)
    ]
    usual = _spellings_of_entities({tag for tags in sentences for tag in tags})
    return [in_bio([usual[tag] for tag in tags]) for tags in sentences] if usual else sentences


def _spellings_of_entities(tags: set[str]) -> dict[str, str] | None:
    """None where the tags mark no entities, as parts of speech do not."""
    usual = _usual_spellings(tags)
    return usual if {"O", "o"} & {*usual.values()} or all(tag[1:2] == "-" for tag in usual.values()) else None


def _items(cell: Cell) -> list[Cell]:
    listed = nested_cell(cell)
    return listed if isinstance(listed, list) else str(cell).split()


def _usual_spellings(tags: set[str]) -> dict[str, str]:
    """With `PER-B` as `B-PER`; and with a zero, a dash or an underscore as `O`, among tags that mark entities."""
    marks, outside = "".join(_AS_BIO), {"0", "-", "_"}
    named = tags - outside - {"O", "o"}
    is_mark_first = all(re.match(rf"(?i)[{marks}][-_].", tag) for tag in named)
    is_mark_last = not is_mark_first and all(re.search(rf"(?i).[-_][{marks}]$", tag) for tag in named)
    spellings = {tag: f"{tag[-1]}-{tag[:-2]}" if is_mark_last and tag in named else tag for tag in tags}
    return spellings | dict.fromkeys(tags & outside if named and (is_mark_first or is_mark_last) else (), "O")


def in_bio(tags: Sequence[str]) -> list[str]:
    """The same entities with `B-` on each one's first word, from IOB1, BIOES, BILOU or bare types."""
    converted, open_type = [], None
    for tag in tags:
        has_mark = tag[1:2] in ("-", "_") and tag[0].upper() in _AS_BIO
        mark, name = (tag[0].upper(), tag[2:]) if has_mark else ("I", tag)
        is_outside = tag in ("O", "o")
        converted.append("O" if is_outside else f"{_AS_BIO[mark] if name == open_type else 'B'}-{name}")
        open_type = None if is_outside or mark in "ELSU" else name
    return converted


class Words(NamedTuple):
    """`places` has where each word starts and ends in `text`."""

    text: str
    words: list[str]
    places: list[tuple[int, int]]

    def __str__(self) -> str:
        return " ".join(self.words)


def words_of(cell: Cell) -> Words:
    """From a list of words, or from text, which is split at spaces and punctuation."""
    listed = nested_cell(cell)
    if isinstance(listed, list) and all(isinstance(word, str) for word in listed):
        text, pattern = " ".join("_".join(word.split()) or "_" for word in listed), r"\S+"
    elif isinstance(cell, str):
        text, pattern = cell, WORD
    else:
        raise InputError("it is neither text nor a list of words")
    if not (matches := list(regex.finditer(pattern, text))):
        raise InputError("it has no words")
    return Words(text, [match[0] for match in matches], [match.span() for match in matches])


class Window(NamedTuple):
    """`starts` has the place of the first token of each word that this window tags."""

    input_ids: list[int]
    starts: list[int]

    def labelled(self, tags: Iterable[int]) -> dict[str, list[int]]:
        """As a row, in which only a word's first token has a tag. It takes as many `tags` as it has words."""
        labels = [IGNORE_INDEX] * len(self.input_ids)
        for start, tag in zip(self.starts, tags, strict=False):
            labels[start] = tag
        return {"input_ids": self.input_ids, "labels": labels}


class WordWindows:
    """A sentence that is too long is read in overlapping windows, so that each word has context and is tagged once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, limit: int) -> None:
        self._tokenizer, (self._before, self._after) = tokenizer, special_tokens_around(tokenizer)
        self._capacity = limit - len(self._before) - len(self._after)
        if self._capacity < 4:
            raise InputError(f"--max_seq_length {limit} leaves no room for words. Raise it.")

    def of(self, words: Sequence[str]) -> list[Window]:
        tokenizer, margin = self._tokenizer, self._capacity // 4
        spelled = tokenizer([f" {word}" for word in words], add_special_tokens=False, verbose=False).input_ids
        tokens: list[int] = []
        starts = []
        for pieces in spelled:
            starts.append(len(tokens))
            # A tokenizer drops some letters, such as a space of no width.
            tokens += pieces or [tokenizer.unk_token_id or 0]
        windows, word = [], 0
        while word < len(words):
            first = max(0, min(starts[word] - margin, len(tokens) - self._capacity))
            end = first + self._capacity
            own = [
                start
                for start in starts[word : word + self._capacity]
                if start < (end - margin if end < len(tokens) else end)
            ]
            places = [len(self._before) + start - first for start in own]
            windows.append(Window([*self._before, *tokens[first:end], *self._after], places))
            word += len(own)
        return windows


def tokenise_tagged(rows: Dataset, name: str, windows: WordWindows, tags: Sequence[str]) -> Dataset:
    """A row for each window, in order."""
    numbers = match_classes({tag for each in rows["tags"] for tag in each}, tags)

    def encode(batch: dict[str, list[Cell]]) -> dict[str, list[Cell]]:
        columns: dict[str, list[Cell]] = {"input_ids": [], "labels": []}
        for words, of_words in zip(batch["tokens"], batch["tags"], strict=True):
            remaining = (numbers[tag] for tag in of_words)
            for window in windows.of(words):
                for column, values in window.labelled(remaining).items():
                    columns[column].append(values)
        return columns

    encoded = rows.map(encode, batched=True, remove_columns=rows.column_names)
    logger.info(f"{name}: {len(rows):,} sentences in {len(encoded):,} rows.")
    return encoded


def read_sentences(
    options: RecipeOptions,
    tokens_column: str | None = None,
    tags_column: str | None = None,
    tag_names: list[str] | None = None,
) -> tuple[Splits, list[str]]:
    """Each split's `tokens`, `tags` and `text`, and the tags of all of them. Without any data, the bundled sample."""
    listed = {
        "tokens": names_for(tokens_column, [*TOKEN_NAMES, "word", "token"]),
        "tags": names_for(tags_column, [*TAG_NAMES, "tag"]),
    }
    layouts: list[Layout] = [
        listed,
        LastResort({"text": names_for(tokens_column, TEXT_NAMES), "spans": names_for(tags_column, SPAN_NAMES)}),
    ]

    def read(path: Path) -> Dataset:
        names_columns = tokens_column or (tags_column and not tags_column.isdecimal())
        if is_table(path) and (suffix_of(path) != ".tsv" or names_columns):
            return from_table(files.read_table(path, layouts, options, True), path)
        return (read_conllu if is_conllu(path, options) else read_conll)(path, options, tags_column)

    if options.has_data:
        tables = read_splits(options, [listed], read)
    else:
        tables = in_three(read(sample_file("entities.conll", TAGGED_SAMPLE_NAME)))
    check_not_empty(tables, options)
    tables = {name: as_tagged(rows, f"The {name} data", tag_names) for name, rows in tables.items()}
    tags = {tag for rows in tables.values() for each in rows["tags"] for tag in each}
    if (usual := _spellings_of_entities(tags)) is not None:
        tables = {
            name: rows.map(lambda row: {"tags": in_bio([usual[tag] for tag in row["tags"]])})
            for name, rows in tables.items()
        }
        tags = {tag for rows in tables.values() for each in rows["tags"] for tag in each}
    check_one_spelling(tags, "The data")
    if not 2 <= len(tags) <= MOST_TAGS:
        raise InputError(
            f"The data has {len(tags):,} tags, such as {sorted(tags)[:3]}, and needs 2 to {MOST_TAGS:,}. In a CoNLL "
            "file the word comes first on its line, and the tag last."
        )
    return tables, sorted(tags, key=lambda tag: (tag != "O", tag[2:], tag))


def tokenise_sentences(
    tables: Splits, tags: Sequence[str], tokenizer: PreTrainedTokenizerBase, max_length: int
) -> Splits:
    """Each split's windows."""
    windows = WordWindows(tokenizer, max_length)
    return tokenised(tables, lambda table, split: tokenise_tagged(table, split, windows, tags))


def conll_inputs(path: Path, form: FileFormat, trained_column: str) -> Inputs:
    """A CoNLL file's sentences to predict. Any tags are read from the column of training, if that suits the file."""
    is_universal = suffix_of(path) == ".conllu"

    def words() -> Iterator[list[str]]:
        if is_universal:
            return ([word["form"] for word in sentence] for sentence in conllu_sentences(path, form))
        return ([fields[0] for _, fields in lines] for lines in conll_sentences(path, form))

    def tags(column: str | None) -> list[Cell]:
        if not is_universal and all(len(fields) < 2 for lines in conll_sentences(path, form) for _, fields in lines):
            return [None for _ in words()]
        fits = trained_column.casefold() in CONLLU_TAG_FIELDS if is_universal else trained_column.isdecimal()
        column = column or (trained_column if fits else None)
        cells = (read_conllu if is_universal else read_conll)(path, form, column)["tags"][:]
        return [None if is_universal and {*nested_cell(cell)} <= {"", "_"} else cell for cell in cells]

    return replace(one_column(path, "tokens", words, pa.list_(pa.string())), truths=tags)


def true_entities(
    sentences: Sequence[Cell], cells: Sequence[Cell], where: str, tag_names: Sequence[str] | None
) -> list[list[Span] | None]:
    """For each sentence, from its cell of tags or of spans. None where that is blank."""
    found: list[list[Span] | None] = []
    if are_spans(cells):
        for number, (sentence, cell) in enumerate(zip(sentences, cells, strict=True), 1):
            spans = character_spans(cell, f"{where}, row {number:,}")
            found.append(None if cell == "" else _on_whole_words(spans, sentence))
        return found
    for number, (sentence, tags) in enumerate(
        zip(sentences, tags_as_in_training(cells, where, tag_names), strict=True), 1
    ):
        if tags:
            check_a_tag_for_each_word(words_of(sentence).words, tags, f"{where}, sentence {number:,}")
        found.append(spans_of(tags) if tags else None)
    return found


def _on_whole_words(spans: Sequence[tuple[int, int, str]], sentence: Cell) -> list[Span]:
    """A model tags whole words, so no answer can be a span that cuts one."""
    try:
        places = words_of(sentence).places
    except InputError:  # It gets no answer either.
        return []
    firsts = {start: word for word, (start, _) in enumerate(places)}
    lasts = {end: word for word, (_, end) in enumerate(places)}
    return [Span(name, firsts[start], lasts[end]) for start, end, name in spans if start in firsts and end in lasts]
