"""Causal language models, which continue a text, and masked ones, which fill its gaps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from hf_calib.calibration.repairs.base import Repair
from hf_calib.errors import InputError
from hf_calib.metrics.graders import Grader
from hf_calib.metrics.predictions import Predictions
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import Answer, Input, Split
from hf_calib.tasks.generation import Generation
from hf_calib.tasks.tokens import GENERATING_USAGE, Tokens

_FEWEST_NEW_TOKENS = 32


def last_answer(row: Mapping[str, Any]) -> tuple[int, int]:
    """Where the last stretch of learned tokens starts and ends. In a row without any, both are its length."""
    is_learned = np.asarray(row.get("labels", row["input_ids"])) >= 0
    for name in ("completion_mask", "assistant_masks", "attention_mask"):
        is_learned &= np.asarray(row.get(name, 1)) != 0
    edges = np.flatnonzero(np.diff(is_learned, prepend=False, append=False))
    return (int(edges[-2]), int(edges[-1])) if len(edges) else (len(is_learned), len(is_learned))


def with_answers(split: Split, tokenizer: Any) -> Split:
    """With each row's prompt as `source` and its answer as `reference`, unless it is running text."""
    texts: dict[str, list[str]] = {"source": [], "reference": []}
    for row in split.rows:
        start, end = last_answer(row)
        has_mask = "completion_mask" in row or "assistant_masks" in row
        if np.sum(row.get("attention_mask", [1] * start)[:start]) < (1 if has_mask else 2):
            return split
        for name, tokens in (("source", row["input_ids"][:start]), ("reference", row["input_ids"][start:end])):
            texts[name].append(tokenizer.decode(tokens, skip_special_tokens=True).strip())
    return replace(split, texts={**split.texts, **texts})


@dataclass
class LanguageModel(Generation):
    """A causal language model.

    Example:
        task = LanguageModel(input_columns=["prompt"], max_length=512)
    """

    name = "language_model"
    recipe = "language-model"
    hub_task = "text-generation"
    usage = GENERATING_USAGE.format("CausalLM")
    usual_new_tokens: ClassVar[int] = 64
    writes_words = False
    truth_flags = ("completion_column", "output_column")

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is LanguageModel and model.generates and not model.is_seq2seq and "choices" not in settings

    def splits_of(self, scorer: Scorer, datasets: Mapping[str, Any]) -> dict[str, Split]:
        splits = super().splits_of(scorer, datasets)
        return {
            name: with_answers(split, scorer.processing_class) if split.texts else split
            for name, split in splits.items()
        }

    def inputs_of(self, scorer: Scorer, split: Split) -> Sequence[Input]:
        """Each row up to its last answer. A model may write twice as much as nearly any reference."""
        spans = [last_answer(row) for row in split.rows]
        positions = replace(self, max_length=10**9).length_limit(scorer)
        usual = int(2 * np.quantile([end - start for start, end in spans], 0.99))
        self.max_new_tokens = self.max_new_tokens or min(max(_FEWEST_NEW_TOKENS, usual), positions // 2)
        limit, inputs = self.length_limit(scorer, self.max_new_tokens), []
        for number, (row, (start, _)) in enumerate(zip(split.rows, spans, strict=True)):
            if number in split.uncut:  # As `predict` reads it, which knows nothing of the answer's length.
                inputs.append(self.read(scorer, split.uncut[number], {}, Path()))
                continue
            prompt = np.asarray(row["input_ids"])[:start][
                np.asarray(row.get("attention_mask", [1] * start))[:start] != 0
            ].tolist()
            inputs.append(Input({"input_ids": prompt[-limit:]}, split.texts["source"][number], len(prompt) > limit))
        return inputs

    def usual_grader(self, predictions: Predictions) -> Grader | None:
        return Grader.suiting(predictions.texts["reference"])

    def recipe_flags(self) -> dict[str, Any]:
        return {"block_size": self.max_length}

    def prepare(self, scorer: Scorer, validation: Predictions | None) -> None:
        positions = replace(self, max_length=10**9).length_limit(scorer)
        self.max_new_tokens = self.max_new_tokens or min(self.usual_new_tokens, positions // 2)
        if positions <= self.max_new_tokens:
            raise InputError(f"--max_new_tokens {self.max_new_tokens} leaves no room for a prompt in this model.")

    def tokenised(self, scorer: Scorer, text: str, second: str | None = None) -> Input:
        """As in training: nothing closes a prompt, and a long one loses its start."""
        from hf_calib.data.text import special_tokens_around

        tokenizer, limit = scorer.processing_class, self.length_limit(scorer, self.max_new_tokens or 0)
        start = special_tokens_around(tokenizer)[0]
        tokens = tokenizer(f"{self.prefix or ''}{text}", add_special_tokens=False, verbose=False).input_ids
        tokens = tokens[len(start) :] if tokens[: len(start)] == start else tokens
        return Input({"input_ids": start + tokens[-max(1, limit - len(start)) :]}, text, len(start + tokens) > limit)

    def collator(self, scorer: Scorer) -> Callable[[list[Any]], Any]:
        from hf_calib.data.collator import CalibCollator

        return CalibCollator(scorer.processing_class, padding_side="left")


@dataclass
class MaskedLanguageModel(Tokens):
    name = "masked_language_model"
    recipe = "language-model"
    hub_task = "fill-mask"
    usage = """from transformers import AutoModelForMaskedLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained($location)
model = AutoModelForMaskedLM.from_pretrained($location)
inputs = tokenizer(f"A dog runs through the {tokenizer.mask_token}.", return_tensors="pt")
logits = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id]
print(tokenizer.decode(logits.argmax(-1)))"""

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is MaskedLanguageModel and model.is_a("MaskedLM")

    def outputs(self, scorer: Scorer, inputs: list[Input], repair: Repair) -> Sequence[Any]:
        tokenizer, collate = scorer.processing_class, self.collator(scorer)

        def filled(logits: Any) -> Answer:
            if not len(logits):
                return {"reason": f"it has no {tokenizer.mask_token} to fill"}
            best = logits.argmax(-1)[:, None]
            confidence = repair.apply_to_tensor(logits.float()).log_softmax(-1).gather(1, best).mean().exp()
            words = [word.strip() for word in tokenizer.batch_decode(best, skip_special_tokens=True)]
            return {
                "prediction": " ".join(words),
                "confidence": float(confidence),
                "p_correct": float(confidence ** len(words)),
            }

        def of_batch(rows: list[Any]) -> list[Answer]:
            batch = {name: values.to(scorer.model.device) for name, values in collate(rows).items() if name != "labels"}
            pairs = zip(scorer.model(**batch).logits, batch["input_ids"] == tokenizer.mask_token_id, strict=True)
            return [filled(logits[is_masked]) for logits, is_masked in pairs]

        return scorer.map_batches(of_batch, [given.row for given in inputs], [len(given.value) for given in inputs])
