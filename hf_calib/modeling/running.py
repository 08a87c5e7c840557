"""Run a saved model on raw texts, chats, questions, images or recordings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from hf_calib.calibration.desmoothing import Desmoother
from hf_calib.calibration.repairs import Repair
from hf_calib.data.audio import AUDIO_NAMES, open_sound, sound_features, stored_sound
from hf_calib.data.chat_tokens import ChatTokenizer
from hf_calib.data.chats import Chat, chat_of
from hf_calib.data.collator import CalibCollator
from hf_calib.data.columns import IMAGE_NAMES, TEXT_NAMES
from hf_calib.data.images import open_image, processed, stored_cell
from hf_calib.data.models import base_model, position_limit
from hf_calib.data.questions import LETTERS, question_of
from hf_calib.data.tagged import TOKEN_NAMES, Words, WordWindows, words_of
from hf_calib.data.text import special_tokens_around
from hf_calib.errors import InputError
from hf_calib.modeling.behaviour import without_labels
from hf_calib.modeling.choices import Asking, ChoiceScorer
from hf_calib.modeling.cpu_kernels import fast_cpu_kernels
from hf_calib.modeling.generation import decoded, generate, generated_length, padding_token
from hf_calib.modeling.saved import SavedRun

_USUAL_LENGTH, _CONTINUATION, _ANSWER = 512, 64, 256


class Runner:
    """Reads input as the run's training did. `truncated` counts the texts that were too long."""

    def __init__(self, run: SavedRun, prefix: str = "", max_new_tokens: int | None = None) -> None:
        self.run, self._prefix, self.truncated = run, prefix, 0
        self._kind, self._model, self._processor = run.kind, run.model, run.processor
        task, self._new_tokens = run.record.task, max_new_tokens
        self._chats = ChatTokenizer(run.processor) if task.get("chat") else None
        self._choices = ChoiceScorer(run.model, run.processor, Asking(**task["choices"])) if "choices" in task else None
        if self._kind not in ("images", "speech"):
            positions = min(position_limit(run.model) or 10**9, run.processor.model_max_length)
            if self._kind == "causal":
                self._new_tokens = max_new_tokens or min(_ANSWER if self._chats else _CONTINUATION, positions // 2)
                positions -= self._new_tokens
            if positions < 1:
                raise InputError(f"--max_new_tokens {max_new_tokens} leaves no room for a prompt in this model.")
            self._limit = min(run.record.task.get("max_length", _USUAL_LENGTH), positions)

    @property
    def role(self) -> str:
        """What the input's column holds."""
        return {"images": "image", "speech": "audio"}.get(self._kind, "text")

    @property
    def usual_columns(self) -> list[str]:
        trained_on = self.run.record.task.get("input_columns")
        if self._kind == "images":
            return [*IMAGE_NAMES, "path", "file"]
        if self._kind == "tags":
            return [*(trained_on or TOKEN_NAMES), *TEXT_NAMES]
        if self._kind in ("texts", "speech"):
            return trained_on or list(TEXT_NAMES if self._kind == "texts" else AUDIO_NAMES)
        return [
            *(trained_on or ("source", "src", "prompt")),
            *(("prompt", "question") if self._chats else ()),
            *TEXT_NAMES,
        ]

    @property
    def class_names(self) -> dict[int, str] | None:
        """None unless it gives each row a class."""
        if self._choices is not None:
            return dict(enumerate(LETTERS))
        return self._model.config.id2label if self._kind in ("texts", "images") else None

    def read(self, cell: Any, others: Mapping[str, Any], folder: Path) -> Any:
        """One input, from its cell and the rest of its row. If it cannot be used, the error says why."""
        if self._kind in ("images", "speech"):
            name = str((cell.get("path") if isinstance(cell, dict) else cell if isinstance(cell, str) else None) or "")
            if self._kind == "images":
                return open_image(stored_cell(cell, folder), name)
            return open_sound(stored_sound(cell, folder), name, self._processor.feature_extractor)
        if isinstance(cell, str | int | float):
            cell = str(cell).encode("utf-8", "replace").decode()
        if self._kind == "tags":
            return words_of(cell)
        if self._chats is not None:
            chat = chat_of(cell, others).before_last_answer()
            if not chat.messages:
                raise InputError("it has nothing to answer")
            self._chats.tokens(chat)  # The template may refuse it.
            return chat
        if not isinstance(cell, str):
            raise InputError("it is not text")
        if self._choices is not None:
            question = question_of(cell, others, self.run.record.task["choices_columns"])
            self._choices.encoded(question)
            return question
        return cell

    def encoded(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """A batch for the model, of texts or of what `read` returns."""
        if self._kind == "images":
            batch = {"pixel_values": processed(self._processor, list(inputs)).to(self._model.dtype)}
        elif self._kind == "speech":
            batch = {"input_features": sound_features(self._processor.feature_extractor, inputs).to(self._model.dtype)}
        else:
            collator = CalibCollator(self._processor, padding_side="left" if self._kind == "causal" else None)
            batch = collator([{"input_ids": self._tokens(text)} for text in inputs])
            del batch["labels"]
        return send_to_device(batch, self._model.device)

    def _tokens(self, given: str | Chat) -> list[int]:
        if self._chats is not None:
            chat = given if isinstance(given, Chat) else chat_of(given, {})
            tokens = self._chats.tokens(chat, asks_for_answer=True)
            self.truncated += len(tokens) > self._limit
            return tokens[-self._limit :]
        tokenizer, text = self._processor, f"{self._prefix}{given}"
        if self._kind == "causal":
            # As in training: nothing closes a prompt, and a long one loses its start.
            start, tokens = (
                special_tokens_around(tokenizer)[0],
                tokenizer(text, add_special_tokens=False, verbose=False).input_ids,
            )
            self.truncated += len(start + tokens) > self._limit
            return start + tokens[-max(1, self._limit - len(start)) :]
        tokens = tokenizer(text, verbose=False).input_ids
        self.truncated += len(tokens) > self._limit
        return (
            tokens if len(tokens) <= self._limit else tokenizer(text, truncation=True, max_length=self._limit).input_ids
        )

    @torch.no_grad()
    def class_logits(self, inputs: Sequence[Any]) -> np.ndarray:
        with fast_cpu_kernels(self._model):
            if self._choices is not None:
                return self._choices.logits(inputs)
            return self._model(**self.encoded(inputs)).logits.cpu().double().numpy()

    @torch.no_grad()
    def word_logits(self, sentences: Sequence[Words]) -> list[np.ndarray]:
        """For each sentence, `[words, tags]`."""
        cutter, collator = (
            WordWindows(self._processor, self._limit),
            CalibCollator(self._processor, padding_side="right"),
        )
        windows = [window for sentence in sentences for window in cutter.of(sentence.words)]
        parts = []
        for start in range(0, len(windows), len(sentences)):
            group = windows[start : start + len(sentences)]
            batch = without_labels(collator([{"input_ids": window.input_ids} for window in group]))
            with fast_cpu_kernels(self._model):
                logits = self._model(**send_to_device(batch, self._model.device)).logits.cpu().double().numpy()
            parts += [row[window.starts] for row, window in zip(logits, group, strict=True)]
        return np.split(np.concatenate(parts), np.cumsum([len(sentence.words) for sentence in sentences])[:-1])

    @torch.no_grad()
    def texts(self, inputs: Sequence[Any], repair: Repair) -> list[tuple[str, float] | None]:
        """What the weights generate for each text, and the geometric mean of its tokens' repaired probabilities."""
        batch = self.encoded(inputs)
        with fast_cpu_kernels(self._model):
            return self._filled(batch, repair) if self._kind == "masked" else self._generated(batch, repair)

    def _generated(self, batch: dict[str, Tensor], repair: Repair) -> list[tuple[str, float] | None]:
        model, record, pad = self._model, self.run.record, padding_token(self._processor, self._model)
        processors = [Desmoother(record.smoothing or 0.0, record.prior)] if record.task.get("desmooth") else None  # type: ignore[arg-type]
        length = (
            {"max_new_tokens": self._new_tokens}
            if self._new_tokens
            else {"max_length": record.task.get("generation_max_length")}
        )
        options = {"do_sample": False, "num_return_sequences": 1, "pad_token_id": pad, "logits_processor": processors}
        generated = generate(model, batch, options | length, pad)
        start = batch["input_ids"].shape[1] if self._kind == "causal" else 1
        forced = record.task.get("forced_tokens", 0)
        answers: list[tuple[str, float] | None] = []
        # A row at a time, so that the logits of only one are in memory.
        for row, tokens in enumerate(generated):
            new = tokens[start : start + generated_length(tokens[start:].cpu().numpy(), base_model(model))]
            name = "input_features" if self._kind == "speech" else "input_ids"
            source = batch[name][row][batch["attention_mask"][row].bool()] if name == "input_ids" else batch[name][row]
            if self._kind == "causal":
                logits = model(input_ids=torch.cat([source, new[:-1]])[None]).logits[0, -len(new) :]
            else:
                logits = model(**{name: source[None]}, decoder_input_ids=tokens[None, : len(new)]).logits[0]
            skipped = min(forced, len(new) - 1)
            answers.append((decoded(self._processor, [new])[0], _confidence(logits[skipped:], new[skipped:], repair)))
        return answers

    def _filled(self, batch: dict[str, Tensor], repair: Repair) -> list[tuple[str, float] | None]:
        """None for a text without a mask."""
        answers: list[tuple[str, float] | None] = []
        for logits, is_masked in zip(
            self._model(**batch).logits, batch["input_ids"] == self._processor.mask_token_id, strict=True
        ):
            best = logits[is_masked].argmax(-1)
            words = " ".join(decoded(self._processor, best[:, None])) if len(best) else ""
            answers.append((words, _confidence(logits[is_masked], best, repair)) if len(best) else None)
        return answers


def _confidence(logits: Tensor, tokens: Tensor, repair: Repair) -> float:
    log_probs = repair.apply_to_tensor(logits.float()).log_softmax(-1)
    return float(log_probs.gather(1, tokens[:, None]).mean().exp())


def stored_prefix(run: SavedRun, target_language: str | None) -> str:
    """What training put before each source. A run from the first release kept it only in the model's config."""
    if "prefix" in run.record.task or run.kind != "seq2seq":
        return run.record.task.get("prefix", "")
    tasks = getattr(run.model.config, "task_specific_params", None) or {}
    ending = f"_to_{target_language}" if target_language else ""
    prefixes = {task.get("prefix", "") for name, task in tasks.items() if name.endswith(ending)}
    if len(prefixes) > 1:
        choices = ", ".join(map(repr, sorted(prefixes)))
        raise InputError(
            f"The run does not say what to put before each text. Give --source_prefix: one of {choices}, or '' for "
            "none."
        )
    return prefixes.pop() if prefixes else ""
