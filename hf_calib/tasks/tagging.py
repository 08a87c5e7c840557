"""A tag for each word, as for named entities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hf_calib.calibration.repairs import Repair
from hf_calib.errors import InputError
from hf_calib.io.columns import TAG_NAMES, TEXT_NAMES, TOKEN_NAMES, names_for
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.inputs import Inputs
from hf_calib.io.opening import suffix_of
from hf_calib.metrics.entities import has_entities
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import Reference
from hf_calib.outputs.tags import TagOutputs
from hf_calib.tasks.classification import PIPELINE_USAGE
from hf_calib.tasks.options import USUAL_LENGTH, TagOptions
from hf_calib.tasks.rules import rejection_reason
from hf_calib.tasks.runner import Data, Encoded, Input, Loaded, Preprocessed, Runner, Split
from hf_calib.tasks.task import LoadedModel, Task, is_blank, text_in, trained_reference_column
from hf_calib.types import Cell, Cells, Collator, Example, Examples, Json

if TYPE_CHECKING:
    from transformers import Seq2SeqTrainingArguments

    from hf_calib.tasks.tag_data import Words

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")


@dataclass(frozen=True)
class Tags(Task):
    """A split's `rows` are windows, in order, and its `input` has each sentence's words with one space between.

    Example:
        data = recipe.arrange(Tags.load_dataset(options))
    """

    name = "tags"
    outputs = TagOutputs
    options = TagOptions
    reference_flags = ("tags_column",)
    reference_column, unlabelled = "tags", "-1"
    supports_ood_detection = False
    hub_task = "token-classification"
    usage = PIPELINE_USAGE.format(hub_task)

    @classmethod
    def load_dataset(cls, options: TagOptions) -> Data:
        from hf_calib.tasks.tag_data import TAGGED_SAMPLE_NAME, read_sentences

        cls.outputs.check_request(options)
        tables, tags = read_sentences(options, options.tokens_column, options.tags_column, options.tag_names)
        sample_name = None if options.has_data else TAGGED_SAMPLE_NAME
        return Data(tables, "text", "a sentence", class_names=tags, sample_name=sample_name)

    @classmethod
    def load_model(cls, options: TagOptions, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        from hf_calib.modeling.loading import length_limit, load_tokenizer
        from hf_calib.tasks.models import load_classifier, trainable

        model = load_classifier("tags", options.model_name, data.class_names, options, args.do_train)
        tokenizer = load_tokenizer(options.model_name)
        limit = length_limit(model, tokenizer, "--max_seq_length", options.max_seq_length, USUAL_LENGTH)
        task = cls(input_columns=names_for(options.tokens_column, TOKEN_NAMES), max_length=limit)
        return LoadedModel(task, trainable(model, "tags", options), tokenizer)

    def encode(self, loaded: Loaded, data: Data, options: TagOptions, args: Seq2SeqTrainingArguments) -> Encoded:
        from hf_calib.tasks.class_data import labelled_splits
        from hf_calib.tasks.models import classes_of_model
        from hf_calib.tasks.tag_data import tokenise_sentences

        tags = classes_of_model(loaded.model)
        rows = tokenise_sentences(data.tables, tags, loaded.processor, self.max_length or USUAL_LENGTH)
        return Encoded(rows.get("train"), labelled_splits(rows, data.tables, "text"), self.collator(loaded))

    def decode(self, loaded: Loaded, rows: Examples) -> Split:
        """A word runs from one tagged token to the next."""

        def sentence(row: Example) -> str:
            starts = np.flatnonzero(np.array(row["labels"]) >= 0)
            words = np.split(np.array(row["input_ids"]), starts)[1:]
            if not hasattr(tokenizer := loaded.processor, "decode"):
                return " ".join(str(word[0]) for word in words)
            return " ".join("".join(tokenizer.decode(word, skip_special_tokens=True).split()) or "_" for word in words)

        return Split(rows, {"input": [*map(sentence, rows)]})

    def open_inputs(self, rows: Path | Examples, columns: Sequence[str] = (), form: FileFormat = UTF_8) -> Inputs:
        from hf_calib.tasks.tag_data import conll_inputs

        if isinstance(rows, Path) and suffix_of(rows) in CONLL_SUFFIXES:
            return conll_inputs(rows, form, trained_reference_column(self) or "")
        inputs = super().open_inputs(rows, columns, form)
        cells = [cells.get(inputs.column) for cells, _ in islice(inputs.rows(), 50)]
        ends = [cell.split()[-1] for cell in cells if isinstance(cell, str) and len(cell.split()) > 1]
        if isinstance(rows, Path) and ends and has_entities(ends):  # Each line would be taken for a sentence.
            raise InputError(f"{rows} has a word and its tag on each line. To read it so, give it the ending .conll.")
        return inputs

    def preprocess(self, loaded: Loaded, cell: Cell, others: Cells, folder: Path) -> Input:
        from hf_calib.tasks.tag_data import WordWindows, words_of

        sentence = words_of(cell if isinstance(cell, list) else text_in(cell))
        windows = WordWindows(loaded.processor, self._length_limit(loaded)).of(sentence.words)
        parts = [Input(window.labelled([0] * len(window.starts))) for window in windows]
        return self._sentence(loaded, sentence)._replace(parts=parts)

    def preprocess_split(self, loaded: Loaded, split: Split) -> Preprocessed:
        from hf_calib.tasks.tag_data import Words

        sentences = [Words(text, text.split(), []) for text in split.texts["input"]]
        return Preprocessed(split.rows, [self._sentence(loaded, sentence) for sentence in sentences])

    def collator(self, loaded: Loaded) -> Collator:
        from hf_calib.data.collator import CalibCollator

        return CalibCollator(loaded.processor, padding_side="right")

    def forward(self, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
        """A word's first token has a label, which on a new row only marks its place."""
        logits, labels = [], []
        for of_tokens, row_labels in zip(*runner.predict_logits(given.rows), strict=True):
            starts = np.flatnonzero(np.asarray(row_labels) >= 0)
            logits.append(of_tokens[starts])
            labels.append(np.asarray(row_labels)[starts])
        names = self.class_names(runner) or {tag: str(tag) for tag in range(logits[0].shape[-1])}
        sentences = [each.value.words for each in given.inputs]
        return Predictions.from_logits(
            np.concatenate(logits),
            np.concatenate(labels),
            example=np.repeat(np.arange(len(sentences)), [*map(len, sentences)]),
            class_names=names,
            texts={"input": [*map(" ".join, sentences)]},
            about={"tags": [names[tag] for tag in sorted(names)]},
        )

    def references(self, loaded: Loaded, cells: Sequence[Cell], inputs: Inputs) -> list[Reference | None]:
        """From a tag for each word, or from spans of the text."""
        from hf_calib.tasks.tag_data import true_entities

        sentences = [inputs.cell_of(row) for row, _ in inputs.rows()]
        given = ["" if is_blank(cell) or str(cell) == self.unlabelled else cell for cell in cells]
        return true_entities(sentences, given, str(inputs.table.path), (self.data_flags or {}).get("tag_names"))

    def flags(self) -> Json:
        return {"max_seq_length": self.max_length}

    def card_facts(self) -> Json:
        return {"example_input": "Maria flew to Lisbon."}

    def _input_names(self) -> list[str]:
        return [*(self.input_columns or TOKEN_NAMES), *TEXT_NAMES]

    def _reference_names(self) -> list[str]:
        return list(TAG_NAMES)

    def _sentence(self, loaded: Loaded, sentence: Words) -> Input:
        if not hasattr(loaded.processor, "all_special_ids"):
            return Input(None, sentence)
        tokens = loaded.processor(sentence.text, verbose=False).input_ids
        return Input(None, sentence, rejection_reason(loaded.processor, tokens, sentence.text, was_cut=False))
