"""A language model as a classifier: each label's logit is the log-probability of its name after a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_calib.errors import InputError
from hf_calib.io.columns import joined
from hf_calib.metrics.checks import checked_logits
from hf_calib.metrics.predictions import Predictions
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import Input, Measurement, Split, Task
from hf_calib.tasks.classes.task import Classes, text_flags
from hf_calib.tasks.tokens import GENERATING_USAGE

SLOT = "{text}"


@dataclass
class PromptedClasses(Classes):
    """A split's `rows` are pairs of a text and the number of its label.

    Attributes:
        prompt: With `{text}` where the input goes.

    Example:
        task = PromptedClasses(labels=["sport", "business"], prompt="Article: {text}\\nTopic:")
    """

    name = "prompted_classes"
    hub_task = "text-generation"
    usage = GENERATING_USAGE.format("CausalLM")

    labels: list[str] = field(default_factory=list)
    prompt: str = SLOT

    @property
    def can_fold(self) -> bool:
        return False

    def continues(self, earlier: Task) -> bool:
        return isinstance(earlier, PromptedClasses) and (earlier.labels, earlier.prompt) == (self.labels, self.prompt)

    def recipe_flags(self) -> dict[str, Any]:
        return text_flags(self) | {"labels": self.labels, "prompt": self.prompt}

    def endings(self, scorer: Scorer) -> list[list[int]]:
        """Each label's tokens, as they follow the prompt."""
        tokenizer, lead = scorer.processing_class, self.prompt.replace(SLOT, "a").rstrip(" ")
        start = len(tokenizer(lead, add_special_tokens=False).input_ids)
        texts = [f"{lead}{'' if lead.endswith(chr(10)) else ' '}{label}" for label in self.labels]
        endings = [tokens[start:] for tokens in tokenizer(texts, add_special_tokens=False).input_ids]
        if not all(endings) or len({*map(tuple, endings)}) < len(endings):
            raise InputError("The model's tokenizer cannot tell the --labels apart. Give them other names.")
        return endings

    def tokenised(self, scorer: Scorer, text: str, second: str | None = None) -> Input:
        """A long text loses its end, and the prompt around it stays whole."""
        from hf_calib.data.text import special_tokens_around

        def encoded(own: str) -> list[int]:
            filled = self.prompt.rstrip(" ").replace(SLOT, own)
            return start + tokenizer(filled, add_special_tokens=False, verbose=False).input_ids

        tokenizer, text, limit = scorer.processing_class, joined([text, second]), self.length_limit(scorer, reserved=16)
        start, kept = special_tokens_around(tokenizer)[0], text
        while len(tokens := encoded(kept)) > limit:
            if not kept:
                raise InputError(
                    f"The prompt alone is longer than {limit} tokens. Shorten it, or raise --max_seq_length."
                )
            kept = kept[: int(0.9 * len(kept) * limit / len(tokens))]
        return Input({"input_ids": tokens}, text, kept != text)

    def logits(self, scorer: Scorer, inputs: Sequence[Input]) -> np.ndarray:
        from hf_calib.tasks.choices.scoring import ending_log_probs

        endings, prompts = self.endings(scorer), [given.row["input_ids"] for given in inputs]

        def of_batch(batch: list[list[int]]) -> list[np.ndarray]:
            return ending_log_probs(scorer.model, scorer.processing_class, [(prompt, endings) for prompt in batch])

        totals = np.stack(scorer.map_batches(of_batch, prompts, [*map(len, prompts)]))
        # The probability of `card` includes that of `card lost`, which is taken out: the longest names first.
        for label in np.argsort([-len(ending) for ending in endings]):
            own = endings[label]
            longer = [other for other, ending in enumerate(endings) if other != label and ending[: len(own)] == own]
            share = np.exp(totals[:, longer] - totals[:, [label]]).sum(1)
            totals[:, label] += np.log1p(-share.clip(max=1 - 1e-6))
        return totals

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        logits = self.logits(scorer, [self.tokenised(scorer, text) for text, _ in split.rows])
        labels = np.array([label for _, label in split.rows])
        details = {
            "class_names": dict(enumerate(self.labels)),
            "texts": dict(split.texts),
            "columns": dict(split.columns),
        }
        return Measurement(
            {}, Predictions.from_logits(checked_logits(logits, lambda row: f"Row {row + 1}"), labels, **details)
        )

    def input_faults(self, scorer: Scorer, split: Split) -> list[str]:
        return [self.input_fault(scorer, self.tokenised(scorer, text)) for text, _ in split.rows]

    def watches_inputs(self, splits: Mapping[str, Split]) -> bool:
        return False

    def names(self, scorer: Scorer) -> Mapping[int, str]:
        return dict(enumerate(self.labels))
