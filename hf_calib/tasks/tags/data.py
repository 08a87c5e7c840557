"""Sentences with a tag for each word: read, brought to one scheme, and cut into windows that a model can read."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import regex
from datasets import Dataset

from hf_calib.data.text import special_tokens_around
from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.columns import TEXT_NAMES, LastResort, Layout, names_for
from hf_calib.io.json_rows import nested_cell
from hf_calib.io.labels import check_one_spelling, class_key, match_classes, spelling
from hf_calib.io.opening import suffix_of
from hf_calib.io.tables import is_table
from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.run.options import RecipeOptions
from hf_calib.run.splits import Splits, check_not_empty, in_three, read_splits, sample_file, tokenised
from hf_calib.tasks.tags.formats import SPAN_NAMES, WORD, from_table, is_conllu, read_conll, read_conllu
from hf_calib.tasks.tags.task import TAG_NAMES, TOKEN_NAMES

logger = logging.getLogger(__name__)

TAGGED_SAMPLE_NAME = "the bundled sample of tagged sentences (model-written and model-labelled)"
MOST_TAGS = 1000
_AS_BIO = {"B": "B", "S": "B", "U": "B", "I": "I", "E": "I", "L": "I", "M": "I"}


def as_tagged(rows: Dataset, where: str, tag_names: Sequence[str] | None) -> Dataset:
    """With lists of `tokens` and `tags`, and the sentence as `text`. Numbers become the `tag_names` that they count."""
    are_numbers = _are_numbers(map(_items, rows["tags"]))

    def converted(row: dict[str, str], number: int) -> dict[str, Any]:
        tokens, tags = (_items(row[name]) for name in ("tokens", "tags"))
        sentence = f"{where}, sentence {number + 1:,}"
        check_a_tag_for_each_word(tokens, tags, sentence)
        tags = _named(tags, sentence, are_numbers, tag_names)
        words = ["_".join(str(token).split()) or "_" for token in tokens]
        return {"tokens": words, "tags": tags, "text": " ".join(words)}

    return rows.map(converted, with_indices=True, remove_columns=["tokens", "tags"]).filter(
        lambda row: bool(row["text"])
    )


def check_a_tag_for_each_word(words: Sequence[Any], tags: Sequence[Any], where: str) -> None:
    if len(words) != len(tags):
        raise InputError(f"{where} has {len(words)} words and {len(tags)} tags. Mend it.")


def _are_numbers(sentences: Iterable[list[Any]]) -> bool:
    return all(class_key(tag).lstrip("-").isdecimal() for tags in sentences for tag in tags)


def _named(items: list[Any], where: str, are_numbers: bool, tag_names: Sequence[str] | None) -> list[str]:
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


def tags_as_in_training(cells: Sequence[Any], where: str, tag_names: Sequence[str] | None) -> list[list[str]]:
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


def _items(cell: Any) -> list[Any]:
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


def words_of(cell: Any) -> Words:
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


def tokenise_sentences(tables: Splits, tags: Sequence[str], tokenizer: Any, max_length: int) -> Splits:
    """Each split's windows.

    Example:
        rows = tokenise_sentences(tables, tags, tokenizer, 256)
    """
    windows = WordWindows(tokenizer, max_length)
    return tokenised(tables, lambda table, split: tokenise_tagged(table, split, windows, tags))
