"""Run a saved model on raw texts or images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from hf_calib.calibration.desmoothing import Desmoother
from hf_calib.calibration.repairs import Repair
from hf_calib.data.collator import CalibCollator
from hf_calib.data.images import processed
from hf_calib.data.models import base_model, position_limit
from hf_calib.data.text import special_tokens_around
from hf_calib.errors import InputError
from hf_calib.modeling.cpu_kernels import fast_cpu_kernels
from hf_calib.modeling.generation import decoded, generate, generated_length, padding_token
from hf_calib.modeling.saved import SavedRun

_USUAL_LENGTH, _CONTINUATION = 512, 64


class Runner:
    """Reads input as the run's training did. `truncated` counts the texts that were too long."""

    def __init__(self, run: SavedRun, prefix: str = "", max_new_tokens: int | None = None) -> None:
        self.run, self._prefix, self.truncated = run, prefix, 0
        self._kind, self._model, self._processor = run.kind, run.model, run.processor
        self._new_tokens = max_new_tokens or (_CONTINUATION if run.kind == "causal" else None)
        if self._kind != "images":
            positions = min(position_limit(run.model) or 10**9, run.processor.model_max_length)
            if self._kind == "causal":
                self._new_tokens = max_new_tokens or min(_CONTINUATION, positions // 2)
                positions -= self._new_tokens
            if positions < 1:
                raise InputError(f"--max_new_tokens {max_new_tokens} leaves no room for a prompt in this model.")
            self._limit = min(run.record.task.get("max_length", _USUAL_LENGTH), positions)

    def encoded(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """A batch for the model, of texts or of opened images."""
        if self._kind == "images":
            batch = {"pixel_values": processed(self._processor, list(inputs)).to(self._model.dtype)}
        else:
            collator = CalibCollator(self._processor, padding_side="left" if self._kind == "causal" else None)
            batch = collator([{"input_ids": self._tokens(self._prefix + text)} for text in inputs])
            del batch["labels"]
        return send_to_device(batch, self._model.device)

    def _tokens(self, text: str) -> list[int]:
        tokenizer = self._processor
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
            return self._model(**self.encoded(inputs)).logits.cpu().double().numpy()

    @torch.no_grad()
    def texts(self, inputs: Sequence[str], repair: Repair) -> list[tuple[str, float] | None]:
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
        start = 1 if self._kind == "seq2seq" else batch["input_ids"].shape[1]
        answers: list[tuple[str, float] | None] = []
        # A row at a time, so that the logits of only one are in memory.
        for tokens, source, mask in zip(generated, batch["input_ids"], batch["attention_mask"].bool(), strict=True):
            new = tokens[start : start + generated_length(tokens[start:].cpu().numpy(), base_model(model))]
            if self._kind == "seq2seq":
                logits = model(input_ids=source[mask][None], decoder_input_ids=tokens[None, : len(new)]).logits[0]
            else:
                logits = model(input_ids=torch.cat([source[mask], new[:-1]])[None]).logits[0, -len(new) :]
            answers.append((decoded(self._processor, [new])[0], _confidence(logits, new, repair)))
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
