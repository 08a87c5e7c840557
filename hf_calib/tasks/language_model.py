"""Causal language models, which continue a text or a chat, and masked ones, which fill its gaps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from hf_calib.calibration.repairs import Repair
from hf_calib.calibration.results import PREFIXES
from hf_calib.errors import InputError
from hf_calib.io.columns import TEXT_NAMES
from hf_calib.io.inputs import Inputs
from hf_calib.metrics.predictions import Predictions, Sentences
from hf_calib.outputs.base import Reference
from hf_calib.outputs.text import Completions, FilledMasks
from hf_calib.tasks.generation import GENERATING_USAGE, Generation, Tokens, last_answer, real_tokens, with_answers
from hf_calib.tasks.options import TEXT_BLOCK, LanguageModelOptions
from hf_calib.tasks.runner import Data, Encoded, Input, Loaded, Preprocessed, Runner, Split
from hf_calib.tasks.task import LoadedModel, Task, positions_of, text_in
from hf_calib.types import Cell, Cells, Collator, Example, Examples, Json

if TYPE_CHECKING:
    from transformers import Seq2SeqTrainingArguments

_FEWEST_NEW_TOKENS = 32


@dataclass(frozen=True)
class LanguageModel(Generation):
    """A causal language model. For chats, or a masked model, `load_model` gives the task that suits those.

    Example:
        data = recipe.arrange(LanguageModel.load_dataset(options))
    """

    name = "language_model"
    outputs = Completions
    options = LanguageModelOptions
    reference_flags = ("completion_column", "output_column")
    reference_column = "completion"
    hub_task = "text-generation"
    usage = GENERATING_USAGE.format("CausalLM")
    writes_words = False
    usual_new_tokens: ClassVar[int] = 64

    @classmethod
    def load_dataset(cls, options: LanguageModelOptions) -> Data:
        from hf_calib.tasks.corpus import read_corpus

        return read_corpus(options, needs_documents=options.packing)

    @classmethod
    def load_model(cls, options: LanguageModelOptions, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        from hf_calib.tasks.corpus import load_language_model

        model, tokenizer, kind, block_size = load_language_model(options, args, data)
        tasks: dict[str, type[Task]] = {"causal": cls, "chat": ChatModel, "masked": MaskedLanguageModel}
        return LoadedModel(tasks[kind](max_length=block_size, **data.settings), model, tokenizer)

    def encode(
        self, loaded: Loaded, data: Data, options: LanguageModelOptions, args: Seq2SeqTrainingArguments
    ) -> Encoded:
        from hf_calib.tasks.corpus import encode_corpus

        return encode_corpus(data.tables, loaded.processor, self.max_length or TEXT_BLOCK, options, is_masked=False)

    def decode(self, loaded: Loaded, rows: Examples) -> Split:
        split = super().decode(loaded, rows)
        return with_answers(split, loaded.processor) if split.texts else split

    def adapted_to(self, runner: Runner, splits: Mapping[str, Split]) -> Self:
        """It may write twice as much as nearly any reference, in at most half of its positions."""
        first = next((splits[name] for name in PREFIXES if name in splits), None)
        if first is not None and "reference" not in first.texts:
            return self
        wanted, positions = self.usual_new_tokens, positions_of(runner)
        if first is not None:
            lengths = [end - start for start, end in map(last_answer, first.rows)]
            wanted = max(_FEWEST_NEW_TOKENS, int(2 * np.quantile(lengths, 0.99)))
        most = self.max_new_tokens or min(wanted, positions // 2)
        if positions <= most:
            raise InputError(f"--max_new_tokens {most} leaves no room for a prompt in this model.")
        return replace(super().adapted_to(runner, splits), max_new_tokens=most)

    def preprocess_split(self, loaded: Loaded, split: Split) -> Preprocessed:
        """Each row up to its last answer."""
        limit, inputs = self._length_limit(loaded, self.max_new_tokens or 0), []
        for number, (row, source) in enumerate(zip(split.rows, split.texts["source"], strict=True)):
            if number in split.whole_inputs:  # It was cut to make room for its answer, whose length `predict` lacks.
                inputs.append(self.preprocess(loaded, split.whole_inputs[number], {}, Path()))
            else:
                prompt = real_tokens(row, end=last_answer(row)[0])
                inputs.append(self._input(loaded, {"input_ids": prompt[-limit:]}, source, len(prompt) > limit))
        return Preprocessed.of(inputs)

    def collator(self, loaded: Loaded) -> Collator:
        from hf_calib.data.collator import CalibCollator

        return CalibCollator(loaded.processor, padding_side="left")

    def flags(self) -> Json:
        return {"block_size": self.max_length}

    def card_facts(self) -> Json:
        return {"example_input": "The weather"}

    def _tokenized(self, loaded: Loaded, text: str, second: str | None = None) -> Input:
        """As in training: nothing closes a prompt, and a long one loses its start."""
        from hf_calib.data.text import special_tokens_around

        tokenizer, limit = loaded.processor, self._length_limit(loaded, self.max_new_tokens or 0)
        start = special_tokens_around(tokenizer)[0]
        tokens = tokenizer(f"{self.prefix or ''}{text}", add_special_tokens=False, verbose=False).input_ids
        if tokens[: len(start)] == start:
            tokens = tokens[len(start) :]
        row = {"input_ids": start + tokens[-max(1, limit - len(start)) :]}
        return self._input(loaded, row, text, len(start + tokens) > limit)


@dataclass(frozen=True)
class ChatModel(LanguageModel):
    """A language model whose input goes through the tokenizer's chat template."""

    name = "chat"
    usual_new_tokens = 256
    usage = """from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained($location)
model = AutoModelForCausalLM.from_pretrained($location)
chat = [{"role": "user", "content": $example}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens=40)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""

    def preprocess(self, loaded: Loaded, cell: Cell, others: Cells, folder: Path) -> Input:
        from hf_calib.tasks.chats import Chat, ChatTokenizer, chat_of

        if not isinstance(cell, Chat):
            cell = chat_of(cell if isinstance(cell, list | dict) else text_in(cell), others)
        chat = cell.before_last_answer()
        if not chat.messages:
            raise InputError("it has nothing to answer")
        tokens = ChatTokenizer(loaded.processor).tokens(chat, asks_for_answer=True)
        limit = self._length_limit(loaded, self.max_new_tokens or 0)
        return self._input(loaded, {"input_ids": tokens[-limit:]}, chat, len(tokens) > limit)

    def references(self, loaded: Loaded, cells: Sequence[Cell], inputs: Inputs) -> list[Reference | None]:
        """Without a column of them, each conversation's own last answer."""
        from hf_calib.tasks.chats import closing_answer

        if all(cell is None for cell in cells):
            cells = [closing_answer(inputs.cell_of(row)) for row, _ in inputs.rows()]
        return super().references(loaded, cells, inputs)

    def settings(self) -> Json:
        return super().settings() | {"chat": True}

    def card_facts(self) -> Json:
        return {"example_input": "What is the capital of France?"}

    def _input_names(self) -> list[str]:
        return [*(self.input_columns or ("messages",)), "prompt", "question", *TEXT_NAMES]


@dataclass(frozen=True)
class MaskedLanguageModel(Tokens):
    """It gives each mask of a text its likeliest token."""

    name = "masked_language_model"
    outputs = FilledMasks
    options = LanguageModelOptions
    hub_task = "fill-mask"
    usage = """from transformers import AutoModelForMaskedLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained($location)
model = AutoModelForMaskedLM.from_pretrained($location)
inputs = tokenizer(f"A dog runs through the {tokenizer.mask_token}.", return_tensors="pt")
logits = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id]
print(tokenizer.decode(logits.argmax(-1)))"""

    def encode(
        self, loaded: Loaded, data: Data, options: LanguageModelOptions, args: Seq2SeqTrainingArguments
    ) -> Encoded:
        from hf_calib.tasks.corpus import encode_corpus

        return encode_corpus(data.tables, loaded.processor, self.max_length or TEXT_BLOCK, options, is_masked=True)

    def preprocess(self, loaded: Loaded, cell: Cell, others: Cells, folder: Path) -> Input:
        given = super().preprocess(loaded, cell, others, folder)
        if loaded.processor.mask_token_id not in given.row["input_ids"]:
            raise InputError(f"it has no {loaded.processor.mask_token} to fill")
        return given

    def forward(self, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
        from hf_calib.modeling.generation import on_device_of

        tokenizer, collate = runner.processor, self.collator(runner)

        def of_batch(rows: list[Example]) -> Iterator[tuple[list[str], np.ndarray]]:
            batch = on_device_of(runner.model, collate(rows))
            for of_row, tokens in zip(runner.model(**batch).logits, batch["input_ids"], strict=True):
                logits = of_row[tokens == tokenizer.mask_token_id]
                best = logits.argmax(-1)[:, None]
                log_probs = repair.apply_to_tensor(logits.float()).log_softmax(-1).gather(1, best)[:, 0]
                words = [word.strip() for word in tokenizer.batch_decode(best, skip_special_tokens=True)]
                yield words, log_probs.double().cpu().numpy()

        filled = runner.map_batches(of_batch, given.rows, [len(row["input_ids"]) for row in given.rows])
        words, log_probs = [each for each, _ in filled], [each for _, each in filled]
        sentences = Sentences(np.exp([each.mean() for each in log_probs]), None, words, log_probs)
        return Predictions.from_texts(sentences, texts={"prediction": [*map(" ".join, words)]})

    def card_facts(self) -> Json:
        return {"example_input": "The weather"}
