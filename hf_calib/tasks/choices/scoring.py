"""How likely a causal language model finds each choice of a question."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from hf_calib.data.collator import CalibCollator
from hf_calib.data.models import device_of, forward_arguments, is_sharded, position_limit, without_wrappers
from hf_calib.data.text import special_tokens_around
from hf_calib.errors import InputError
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.trials import observing
from hf_calib.tasks.chat.conversations import Chat
from hf_calib.tasks.chat.tokens import ChatTokenizer
from hf_calib.tasks.choices.data import LETTERS, Question

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class PromptFormat:
    """How a question is put. A run's record keeps it, for `predict`. `width` is the most choices that one has."""

    method: str
    width: int
    as_chat: bool = False


class ChoiceScorer:
    def __init__(self, model: Any, tokenizer: Any, prompt_format: PromptFormat) -> None:
        self._model, self._tokenizer, self._prompt_format = model, tokenizer, prompt_format
        self._chats = ChatTokenizer(tokenizer) if prompt_format.as_chat else None
        self._start, self._limit = special_tokens_around(tokenizer)[0], position_limit(model)

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def encoded(self, question: Question) -> tuple[list[int], list[list[int]]]:
        """The prompt's tokens, and those that follow it for each choice."""
        lines, answers = [f"Question: {question.text}"], question.choices
        if self._prompt_format.method == "letter":
            answers = list(LETTERS[: len(answers)])
            lines += [f"{letter}. {choice}" for letter, choice in zip(answers, question.choices, strict=True)]
        text = "\n".join([*lines, "Answer:"])
        if self._chats is not None:
            prompt = self._chats.tokens(Chat([{"role": "user", "content": text}]), asks_for_answer=True)
            endings = list(map(self._tokens, answers))
        else:
            # With the prompt, since a word's tokens may depend on what stands before it.
            own = self._tokens(text)
            prompt, endings = self._start + own, [self._tokens(f"{text} {answer}")[len(own) :] for answer in answers]
        if len(answers) > self._prompt_format.width:
            raise InputError(
                f"it has {len(answers)} choices, and the run was calibrated on at most {self._prompt_format.width}"
            )
        if not all(endings):
            raise InputError("the tokenizer gives one of its choices no tokens")
        if self._prompt_format.method == "letter" and len({*map(tuple, endings)}) < len(endings):
            raise InputError("the tokenizer cannot tell its letters apart")
        if self._limit and (length := len(prompt) + max(map(len, endings))) > self._limit:
            raise InputError(f"it has {length:,} tokens, and the model has positions for {self._limit:,}")
        return prompt, endings

    def logits(self, questions: Sequence[Question]) -> np.ndarray:
        """`[questions, width]`, with −inf for a choice that a question lacks."""
        scores = np.full((len(questions), self._prompt_format.width), -np.inf)
        totals = ending_log_probs(self._model, self._tokenizer, [*map(self.encoded, questions)])
        for row, question, own in zip(scores, questions, totals, strict=True):
            per_letter = self._prompt_format.method == "likelihood_per_letter"
            row[: len(own)] = own / [len(choice) if per_letter else 1 for choice in question.choices]
        return scores


def ending_log_probs(
    model: Any, tokenizer: Any, prompts: Sequence[tuple[list[int], list[list[int]]]]
) -> list[np.ndarray]:
    """For each prompt with its endings: the log-probability of each ending."""
    # Endings that differ only in their last token, as letters do, share a row.
    asked: dict[tuple[int, ...], list[tuple[int, int, list[int]]]] = defaultdict(list)
    for number, (prompt, endings) in enumerate(prompts):
        for choice, ending in enumerate(endings):
            asked[(*prompt, *ending[:-1])].append((number, choice, ending))
    model, rows, totals = without_wrappers(model), list(asked), [np.zeros(len(endings)) for _, endings in prompts]
    longest = max(len(ending) for each in asked.values() for *_, ending in each)
    savings = {
        name: value
        for name, value in {"logits_to_keep": longest, "use_cache": False}.items()
        if name in forward_arguments(model)
    }
    # A sharded model needs every rank to make equally many passes.
    at_once = len(rows) if is_sharded(model) else _ROWS_AT_ONCE
    for part in (rows[start : start + at_once] for start in range(0, len(rows), at_once)):
        batch = without_labels(
            CalibCollator(tokenizer, model, padding_side="left")([{"input_ids": tokens} for tokens in part])
        )
        with observing(model):
            all_logits = model(**send_to_device(batch, device_of(model)), **savings).logits
        for logits, tokens in zip(all_logits, part, strict=True):
            for number, choice, ending in asked[tokens]:
                log_probs = logits[-len(ending) :].float().log_softmax(-1)
                totals[number][choice] = float(log_probs[torch.arange(len(ending)), ending].sum())
    return totals
