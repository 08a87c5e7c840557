"""Sentences with a tag for each word: from CoNLL files or tables, and in windows that a model can read."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import regex
from datasets import Dataset

from hf_calib.data.text import special_tokens_around
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import names_for
from hf_calib.io.formats import FileFormat
from hf_calib.io.json_rows import nested_cell
from hf_calib.io.labels import check_one_spelling, class_key, match_classes, spelling
from hf_calib.io.opening import require_file, suffix_of, text_lines
from hf_calib.io.tables import is_table
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.run.options import RecipeOptions
from hf_calib.run.splits import Splits, check_not_empty, in_three, read_splits, sample_file, tokenised
from hf_calib.tasks.tags.task import TAG_NAMES, TOKEN_NAMES

logger = logging.getLogger(__name__)

TAGGED_SAMPLE_NAME = "the bundled sample of tagged sentences (model-written and model-labelled)"
MOST_TAGS = 1000
_WORD = r"(?V1)https?://\S+|\p{Han}|['’]s\b|[@#]?[\w--\p{Han}]+(?:(?:[-.]|['’](?!s\b))[\w--\p{Han}]+)*|\X(?<!\s)"
_AS_BIO = {"B": "B", "S": "B", "U": "B", "I": "I", "E": "I", "L": "I", "M": "I"}


def conll_sentences(path: Path, form: FileFormat) -> Iterator[list[tuple[int, list[str]]]]:
    """Each sentence's lines, numbered and split into their fields. A first column that counts the words is dropped."""
    sample = list(islice(_blocks(path, form), 20))
    is_counted = any(len(lines) > 1 for lines in sample) and all(
        len(fields) > 2 and fields[0] == str(place) for lines in sample for place, (_, fields) in enumerate(lines, 1)
    )
    if is_counted and len(sample[0][0][1]) > 3:
        raise InputError(f"{path} numbers its words, and has several columns after them. Keep the word and its tag.")
    for lines in _blocks(path, form):
        yield [(number, fields[is_counted:] or fields) for number, fields in lines]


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


def read_conll(path: Path, form: FileFormat) -> Dataset:
    """A word and its tag on each line, first and last, and a blank line between sentences."""
    rows: dict[str, list[str]] = {"tokens": [], "tags": []}
    for lines in conll_sentences(path, form):
        for number, fields in lines:
            if len(fields) < 2:
                raise InputError(f"{path}, line {number}: {fields[0][:40]!r} is no word with its tag. Give it both.")
        rows["tokens"].append(json.dumps([fields[0] for _, fields in lines]))
        rows["tags"].append(json.dumps([fields[-1] for _, fields in lines]))
    return Dataset.from_dict(rows)


def as_tagged(rows: Dataset, where: str, tag_names: Sequence[str] | None) -> Dataset:
    """With lists of `tokens` and `tags`, and the sentence as `text`. Numbers become the `tag_names` that they count."""

    def converted(row: dict[str, str], number: int) -> dict[str, Any]:
        tokens, tags = (_items(row[name]) for name in ("tokens", "tags"))
        if len(tokens) != len(tags):
            raise InputError(f"{where}, sentence {number + 1:,} has {len(tokens)} words and {len(tags)} tags. Mend it.")
        tags = [class_key(tag) if isinstance(tag, int | float) else spelling(tag) for tag in tags]
        if unfit := [tag for tag in tags if not tag or tag.startswith("[") or re.fullmatch(r"-\d+", tag)]:
            raise InputError(
                f"{where}, sentence {number + 1:,} has {unfit[0]!r} in place of a tag. Tag every word, or leave the "
                "sentence or its split out."
            )
        if tags and all(tag.isdecimal() for tag in tags):
            if tag_names is None or max(map(int, tags)) >= len(tag_names):
                raise InputError(
                    f"{where}, sentence {number + 1:,} has the number {max(map(int, tags))} as a tag. Say what each "
                    "number stands for, in order: --tag_names O B-PER I-PER and so on."
                )
            tags = [tag_names[int(tag)] for tag in tags]
        words = ["_".join(str(token).split()) or "_" for token in tokens]
        return {"tokens": words, "tags": tags, "text": " ".join(words)}

    return rows.map(converted, with_indices=True, remove_columns=["tokens", "tags"]).filter(
        lambda row: bool(row["text"])
    )


def _items(cell: str) -> list[Any]:
    listed = nested_cell(cell)
    return listed if isinstance(listed, list) else cell.split()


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


def words_of(cell: Any) -> Words:
    """From a list of words, or from text, which is split at spaces and punctuation."""
    listed = nested_cell(cell)
    if isinstance(listed, list) and all(isinstance(word, str) for word in listed):
        text, pattern = " ".join("_".join(word.split()) or "_" for word in listed), r"\S+"
    elif isinstance(cell, str):
        text, pattern = cell, _WORD
    else:
        raise InputError("it is neither text nor a list of words")
    if not (matches := list(regex.finditer(pattern, text))):
        raise InputError("it has no words")
    return Words(text, [match[0] for match in matches], [match.span() for match in matches])


class Window(NamedTuple):
    """`starts` has the place of the first token of each word that this window tags."""

    input_ids: list[int]
    starts: list[int]


class WordWindows:
    """A sentence that is too long is read in overlapping windows, so that each word has context and is tagged once."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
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
    """A row for each window, in order. Only a word's first token has its tag."""
    numbers = match_classes({tag for each in rows["tags"] for tag in each}, tags)

    def encode(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"input_ids": [], "labels": []}
        for words, of_words in zip(batch["tokens"], batch["tags"], strict=True):
            remaining = iter(of_words)
            for window in windows.of(words):
                labels = [IGNORE_INDEX] * len(window.input_ids)
                for start in window.starts:
                    labels[start] = numbers[next(remaining)]
                columns["input_ids"].append(window.input_ids)
                columns["labels"].append(labels)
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
    """Each split's `tokens`, `tags` and `text`, and the tags of all of them. Without any data, the bundled sample.

    Example:
        tables, tags = read_sentences(options)
    """
    layout = {
        "tokens": names_for(tokens_column, TOKEN_NAMES),
        "tags": names_for(tags_column, TAG_NAMES),
    }

    def read(path: Path) -> Dataset:
        has_columns = is_table(path) and (suffix_of(path) != ".tsv" or tokens_column or tags_column)
        return files.read_table(path, [layout], options, True) if has_columns else read_conll(path, options)

    if options.has_data:
        tables = read_splits(options, [layout], read)
    else:
        tables = in_three(read(sample_file("entities.conll", TAGGED_SAMPLE_NAME)))
    check_not_empty(tables, options)
    tables = {name: as_tagged(rows, f"The {name} data", tag_names) for name, rows in tables.items()}
    tags = {tag for rows in tables.values() for each in rows["tags"] for tag in each}
    if {"O", "o"} & tags or all(tag[1:2] == "-" for tag in tags):
        tables = {name: rows.map(lambda row: {"tags": in_bio(row["tags"])}) for name, rows in tables.items()}
        tags = {tag for rows in tables.values() for each in rows["tags"] for tag in each}
    check_one_spelling(tags, "The data")
    if not 2 <= len(tags) <= MOST_TAGS:
        raise InputError(
            f"The data has {len(tags):,} tags, such as {sorted(tags)[:3]}, and needs 2 to {MOST_TAGS:,}. In a CoNLL "
            "file the word comes first on its line, and the tag last."
        )
    return tables, sorted(tags, key=lambda tag: (tag != "O", tag[2:], tag))


def tokenise_sentences(tables: Splits, tags: Sequence[str], tokenizer: Any, max_length: int) -> Splits:
    """Each split's windows.

    Example:
        rows = tokenise_sentences(tables, tags, tokenizer, 256)
    """
    windows = WordWindows(tokenizer, max_length)
    return tokenised(tables, lambda table, split: tokenise_tagged(table, split, windows, tags))
