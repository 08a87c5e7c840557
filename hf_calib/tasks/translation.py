"""A translator, of one direction or of several. It reads a text sentence by sentence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from hf_calib.calibration.repairs import Repair
from hf_calib.errors import InputError
from hf_calib.io.bilingual import FILLED_SUFFIXES
from hf_calib.io.columns import candidates
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.inputs import Inputs
from hf_calib.io.opening import suffix_of
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.metrics.predictions import ARROW, DIRECTION
from hf_calib.outputs.base import NOT_VALIDATED, WAS_CUT
from hf_calib.tasks import rules
from hf_calib.tasks.documents import Document, Masked, lost_markup, markup_in, maskings, respelled
from hf_calib.tasks.generation import GenerationOutput, Written
from hf_calib.tasks.options import USUAL_LENGTH, TranslationOptions
from hf_calib.tasks.runner import Data, Encoded, Input, Loaded, Preprocessed, Runner, Split
from hf_calib.tasks.seq2seq import Seq2Seq
from hf_calib.tasks.task import LoadedModel
from hf_calib.types import Cell, Cells, Example, Examples, Json

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import Seq2SeqTrainingArguments


class Direction(NamedTuple):
    """`codes` are the tokenizer's own for both languages, if it has any. Only a validated one is accepted."""

    source: str
    target: str
    prefix: str | None
    codes: Sequence[str] = ()
    is_validated: bool = True

    @property
    def name(self) -> str:
        return self.source + ARROW + self.target


@dataclass(frozen=True)
class Translation(Seq2Seq):
    """A translator. It keeps a text's line breaks, and carries its placeholders and tags through.

    Attributes:
        directions: The fields of each `Direction`, where there are several. Saved as it is, the model has the first.

    Example:
        data = recipe.arrange(Translation.load_dataset(options))
    """

    name = "translation"
    options = TranslationOptions
    reference_flags = ("target_column",)
    reference_column = "target"
    hub_task = "translation"
    output_rules = (
        rules.loops,
        rules.is_untranslated,
        rules.loses_markup,
        rules.loses_sentence,
        rules.loses_number,
        rules.loses_letters,
    )

    directions: list[Json] | None = None

    @cached_property
    def _directions(self) -> list[Direction]:
        own = Direction(self.source_language, self.target_language, self.prefix)
        return [Direction(**each) for each in self.directions or ()] or [own]

    # Training.

    @classmethod
    def load_dataset(cls, options: TranslationOptions) -> Data:
        from hf_calib.tasks.pairs import read_translations, with_directions
        from hf_calib.tasks.splits import SAMPLE_NAME

        columns = (options.source_column, options.target_column)
        tables = read_translations(options, options.source_lang, options.target_lang, *columns)
        tables, pairs = with_directions(tables, options)
        sample_name = None if options.has_data else SAMPLE_NAME
        return Data(tables, "source", "a source sentence", settings={"pairs": pairs}, sample_name=sample_name)

    @classmethod
    def load_model(cls, options: TranslationOptions, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        from hf_calib.modeling.letters import learn_letters
        from hf_calib.modeling.loading import length_limit, load_pretrained
        from hf_calib.tasks import languages
        from hf_calib.tasks.from_scratch import build_from_scratch
        from hf_calib.tasks.models import trainable
        from hf_calib.tasks.pairs import forced_tokens, source_columns

        pairs = data.settings.get("pairs") or [(options.source_lang, options.target_lang)]
        if options.from_scratch:
            texts = data.tables["train"].select_columns(["source", "target"])
            model, tokenizer = build_from_scratch("seq2seq", texts, options, args.resume_from_checkpoint)
        else:
            is_open = options.has_data and not options.model_name_or_path
            name = languages.suitable_model(pairs, args.resume_from_checkpoint) if is_open else options.model_name
            model, tokenizer = load_pretrained(name, "seq2seq", options.dtype, args.do_train)
        marks = languages.language_marks(tokenizer, model.config, pairs, options.source_prefix)
        directions = [Direction(source, target, *own) for (source, target), own in zip(pairs, marks, strict=True)]
        first, letters = directions[0], []
        languages.set_codes(tokenizer, model, first.codes)
        if args.do_train and options.conventions.mends_targets:
            letters = learn_letters(model, tokenizer, data.tables["train"]["target"][:])
        task = cls(
            input_columns=source_columns(first.source, options.source_column),
            max_length=length_limit(model, tokenizer, "--max_source_length", options.max_source_length, USUAL_LENGTH),
            prefix=first.prefix,
            desmooth=options.desmooth,
            forced_tokens=forced_tokens(model, tokenizer, options),
            generates_before_training=not options.from_scratch,
        )._with_directions(_as_validated(directions, data))
        # Saved with the model, so that `generate` does not stop at 20 tokens later either.
        room = length_limit(model, tokenizer, "", None, max(options.max_target_length or 0, USUAL_LENGTH))
        model.generation_config.update(max_length=room, num_beams=args.generation_num_beams)
        return LoadedModel(task, trainable(model, "seq2seq", options, letters), tokenizer)

    def _with_directions(self, directions: Sequence[Direction]) -> Self:
        """A language is named only if all of them share it."""
        from hf_calib.tasks.languages import iso_code

        sources, targets = {each.source for each in directions}, {each.target for each in directions}
        return replace(
            self,
            source_language=sources.pop() if len(sources) == 1 else "",
            target_language=iso_code(targets.pop()) if len(targets) == 1 else "",
            directions=[each._asdict() for each in directions] if len(directions) > 1 or self.directions else None,
        )

    def encode(
        self, loaded: Loaded, data: Data, options: TranslationOptions, args: Seq2SeqTrainingArguments
    ) -> Encoded:
        from datasets import concatenate_datasets

        from hf_calib.tasks.pairs import tokenise_pairs_for
        from hf_calib.tasks.splits import tokenised

        def tokenise(table: Dataset, split: str) -> Dataset:
            if not self.directions:
                return tokenise_pairs_for(self, table, split, loaded, options)
            numbers, parts = self._numbers_of(table[OTHER_COLUMN + DIRECTION][:]), []
            for number in np.unique(numbers):
                with self._facing(loaded, number) as task:
                    rows, name = table.select(np.flatnonzero(numbers == number)), self._directions[number].name
                    parts.append(tokenise_pairs_for(task, rows, f"{split}, {name}", loaded, options))
            return concatenate_datasets(parts).select(numbers.argsort(kind="stable").argsort()).flatten_indices()

        if self.directions and args.predict_with_generate and self._directions[0].codes:
            raise InputError("Evaluations during training generate in one direction only. Choose checkpoints by nll.")
        return self._encoded(loaded, tokenised(data.tables, tokenise), data, options, args)

    # Directions.

    def _numbers_of(self, names: Sequence[str]) -> np.ndarray:
        numbers = {each.name: number for number, each in enumerate(self._directions)}
        return np.array([numbers[name] for name in names])

    @contextmanager
    def _facing(self, loaded: Loaded, number: int) -> Iterator[Self]:
        """The task of one direction, for which the tokenizer and the model are set meanwhile."""
        if not self.directions:
            yield self
            return
        from hf_calib.tasks.languages import set_codes

        direction = self._directions[number]
        set_codes(loaded.processor, loaded.model, direction.codes)
        try:
            yield replace(self, prefix=direction.prefix, source_language=direction.source, directions=None)
        finally:
            set_codes(loaded.processor, loaded.model, self._directions[0].codes)

    def _matching(self, source: str, target: str) -> list[int]:
        """The directions between these languages. One that is not known matches any."""
        from hf_calib.tasks.languages import is_same_language, iso_code

        def matches(asked: str, own: str) -> bool:
            # A model of one direction keeps no more of its target's code than the language.
            return (
                not (asked and own) or is_same_language(asked, own) or (not self.directions and iso_code(asked) == own)
            )

        found = [
            n
            for n, each in enumerate(self._directions)
            if matches(source, each.source) and matches(target, each.target)
        ]
        if not found:
            raise InputError(f"the model translates {self._listed}, and not {source or 'any'} → {target or 'any'}")
        return found

    @property
    def _listed(self) -> str:
        return ", ".join(each.name for each in self._directions)

    def narrowed_to(self, source: str, target: str) -> Self:
        """For rows that are all in these languages. Either may be empty."""
        try:
            numbers = self._matching(source, target)
        except InputError as error:
            raise InputError(f"Check --source_lang and --target_lang: {error}.") from None
        return self._with_directions([self._directions[number] for number in numbers]) if self.directions else self

    # Predicting.

    def open_inputs(self, rows: Path | Examples, columns: Sequence[str] = (), form: FileFormat = UTF_8) -> Inputs:
        from hf_calib.tasks.pairs import SOURCE_LANGUAGE, TARGET_LANGUAGE, bilingual_inputs

        if isinstance(rows, Path) and suffix_of(rows) in FILLED_SUFFIXES:
            targets = [each.target for each in self._directions if each.target]
            return replace(bilingual_inputs(rows, targets), reference_names=self._reference_names())
        inputs = super().open_inputs(rows, columns, form)
        if len(self._directions) > 1 and not candidates(inputs.table.header, [*SOURCE_LANGUAGE, *TARGET_LANGUAGE]):
            raise InputError(
                f"This model translates {self._listed}. Say which, in the columns source_lang and target_lang, or to "
                "predict with flags of those names."
            )
        return inputs

    def preprocess(self, loaded: Loaded, cell: Cell, others: Cells, folder: Path) -> Input:
        from hf_calib.tasks.pairs import SOURCE_LANGUAGE, TARGET_LANGUAGE

        columns = (candidates(others, names) for names in (SOURCE_LANGUAGE, TARGET_LANGUAGE))
        asked = [str(others[found[0]] or "").strip() if found else "" for found in columns]
        number, *rivals = self._matching(*asked)
        if rivals:
            raise InputError("its source_lang or target_lang is blank")
        with self._facing(loaded, number) as task:
            return self._in_direction(Seq2Seq.preprocess(task, loaded, cell, others, folder), number)

    def preprocess_split(self, loaded: Loaded, split: Split) -> Preprocessed:
        texts = split.texts["source"]
        numbers = self._numbers_of(split.columns[DIRECTION]).tolist() if self.directions else [0] * len(texts)
        inputs = []
        for given, text, number in zip(super().preprocess_split(loaded, split).inputs, texts, numbers, strict=True):
            is_plain = not self.directions and self._document(text).sentences == [text] and not markup_in(text)
            with self._facing(loaded, number) as task:
                inputs.append(given if is_plain else self._in_direction(task._tokenized(loaded, text), number))
        return Preprocessed.of(inputs)

    def _in_direction(self, given: Input, number: int) -> Input:
        reason = given.reason or ("" if self._directions[number].is_validated else NOT_VALIDATED)
        return given._replace(direction=number, reason=reason)

    def _document(self, text: str) -> Document:
        from hf_calib.tasks.languages import iso_code

        return Document.of(text, iso_code(self.source_language) if self.source_language else "")

    def _tokenized(self, loaded: Loaded, text: str, second: str | None = None) -> Input:
        """A source that is named for no language, such as `noisy`, is cut into sentences only if it is too long."""
        from hf_calib.tasks.languages import language_of

        is_no_language = self.source_language and not language_of(self.source_language)
        if is_no_language and (whole := self._sentence(loaded, text)).reason != WAS_CUT:
            return whole
        sentences = self._document(text).sentences
        if sentences == [text]:
            return self._sentence(loaded, text)
        parts = [self._sentence(loaded, each) for each in sentences]
        tokens = [token for part in parts for token in part.row["input_ids"]]
        return Input({"input_ids": tokens}, text, next((part.reason for part in parts if part.reason), ""), parts)

    def _sentence(self, loaded: Loaded, text: str) -> Input:
        return super()._tokenized(loaded, self._ways_to_show(loaded, text)[0].text)._replace(value=text)

    def _ways_to_show(self, loaded: Loaded, sentence: str) -> list[Masked]:
        """A model gets markup as it is, which it may have learned, unless its tokenizer cannot read that."""
        plain, masked = Masked(sentence, {}), maskings(sentence)
        if masked and loaded.processor.unk_token_id in loaded.processor(" ".join(markup_in(sentence))).input_ids:
            return masked
        return [plain, *masked]

    def _input(self, loaded: Loaded, row: Example, value: Cell, was_cut: bool) -> Input:
        given = super()._input(loaded, row, value, was_cut)
        if given.reason or loaded.processor.unk_token_id not in row["input_ids"]:
            return given
        return given._replace(reason=rules.unknown_name(loaded.processor, value))

    def _written(self, runner: Runner, given: Preprocessed, repair: Repair) -> list[Written]:
        written = {}
        for direction in sorted({each.direction for each in given.inputs}):
            inputs = {place: each for place, each in enumerate(given.inputs) if each.direction == direction}
            with self._facing(runner, direction) as task:
                sentences = [part for each in inputs.values() for part in each.parts or [each]]
                outputs = iter(task._translations(runner, sentences, repair))
                for place, each in inputs.items():
                    written[place] = task._whole(each, list(islice(outputs, len(each.parts) or 1)))
        return [written[place] for place in range(len(written))]

    def _translations(self, runner: Runner, sentences: Sequence[Input], repair: Repair) -> list[GenerationOutput]:
        """A sentence whose markup does not come back is tried again, with other stand-ins."""
        tokenized = partial(Seq2Seq._tokenized, self, runner)
        ways = {place: self._ways_to_show(runner, each.value) for place, each in enumerate(sentences)}
        rows, outputs = [each.row for each in sentences], {}
        while ways:
            again = {}
            for (place, (way, *others)), output in zip(ways.items(), self._generate(runner, rows, repair), strict=True):
                text = way.restored(output.text)
                is_whole = not lost_markup(sentences[place].value, text)
                if is_whole or place not in outputs:
                    outputs[place] = output._replace(text=text)
                if others and not is_whole:
                    again[place] = others
            ways, rows = again, [tokenized(others[0].text).row for others in again.values()]
        return [*outputs.values()]

    def _whole(self, given: Input, outputs: list[GenerationOutput]) -> Written:
        reason = next(filter(None, map(self._output_reason, given.parts or [given], outputs)), "")
        document = self._document(given.value) if given.parts else Document([given.value], ["", ""])
        text = document.with_translations([output.text for output in outputs])
        if markup_in(given.value) or "".join(document.gaps).strip():  # Words are matched to tokens by their letters.
            pieces = [output.text + gap for output, gap in zip(outputs, document.gaps[1:], strict=True)]
            pieces[0] = document.gaps[0] + pieces[0]
            outputs = [
                each._replace(tokens=respelled(each.tokens, own)) for each, own in zip(outputs, pieces, strict=True)
            ]
        return Written(text, reason or rules.loses_markup(given.value, text), outputs)

    # What a run stores.

    def flags(self) -> Json:
        own = {
            "source_lang": self.source_language or None,
            "target_lang": self.target_language or None,
            "source_prefix": self.prefix,
        }
        return ({} if self.directions else own) | {"max_source_length": self.max_length} | super().flags()

    def card_facts(self) -> Json:
        from hf_calib.tasks.languages import iso_code, valid_codes

        example = "A dog runs through the park." if iso_code(self._directions[0].source) == "en" else "Berlin"
        return {
            "tasks": "translation",
            "tags": ["translation"],
            "language": valid_codes(*(code for each in self._directions for code in (each.source, each.target))),
            "example_input": f"{self.prefix}{example}",
        }

    def _input_names(self) -> list[str]:
        """A column that is named after one language does not serve several."""
        names = super()._input_names()
        is_mixed = self.directions and not self.source_language and "source" in names
        return names[names.index("source") :] if is_mixed else names

    def _reference_names(self) -> list[str]:
        from hf_calib.tasks.languages import spellings

        return [*(spellings(self.target_language) if self.target_language else ()), *super()._reference_names()]


def _as_validated(directions: list[Direction], data: Data) -> list[Direction]:
    if len(directions) == 1 or "validation" not in data.tables:
        return directions
    names = {*data.tables["validation"][OTHER_COLUMN + DIRECTION][:]}
    return [each._replace(is_validated=each.name in names) for each in directions]
