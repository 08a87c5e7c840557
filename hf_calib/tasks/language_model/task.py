"""Causal language models, which continue a text, and masked ones, which fill its gaps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from hf_calib.calibration.repairs.base import Repair
from hf_calib.errors import InputError
from hf_calib.metrics.predictions import Predictions
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import Answer, Input
from hf_calib.tasks.tokens import GENERATING_USAGE, Generation, Tokens


@dataclass
class LanguageModel(Generation):
    """A causal language model.

    Example:
        task = LanguageModel(input_columns=["prompt"], max_length=512)
    """

    name = "language_model"
    hub_task = "text-generation"
    usage = GENERATING_USAGE.format("CausalLM")
    usual_new_tokens: ClassVar[int] = 64

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is LanguageModel and model.generates and not model.is_seq2seq and "choices" not in settings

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

    def new_tokens(self, scorer: Scorer, rows: Any, generated: np.ndarray) -> list[np.ndarray]:
        from hf_calib.modeling.generation import generated_length

        written = generated[:, max(len(row["input_ids"]) for row in rows) :]
        return [tokens[: generated_length(tokens, scorer.model)] for tokens in written]

    def with_own_output(self, row: Mapping[str, Any], start: int, tokens: np.ndarray) -> dict[str, Any]:
        prompt = list(row["input_ids"])
        return {"input_ids": [*prompt, *tokens], "labels": [-100] * len(prompt) + list(tokens)}


@dataclass
class MaskedLanguageModel(Tokens):
    name = "masked_language_model"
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
            return {"prediction": " ".join(words), "confidence": float(confidence)}

        def of_batch(rows: list[Any]) -> list[Answer]:
            batch = {name: values.to(scorer.model.device) for name, values in collate(rows).items() if name != "labels"}
            pairs = zip(scorer.model(**batch).logits, batch["input_ids"] == tokenizer.mask_token_id, strict=True)
            return [filled(logits[is_masked]) for logits, is_masked in pairs]

        return scorer.map_batches(of_batch, [given.row for given in inputs], [len(given.value) for given in inputs])
