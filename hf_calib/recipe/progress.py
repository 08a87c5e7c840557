"""What a recipe shows while it trains: a plan, one bar, and a line for each evaluation."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub
import transformers
from tqdm.auto import tqdm
from transformers import (
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)
from transformers.trainer_utils import has_length

from hf_calib.data.models import base_model
from hf_calib.metrics.names import figure, metric_title
from hf_calib.metrics.texts import TEXT_METRICS
from hf_calib.modeling.memory import is_cuda
from hf_calib.reporting.tables import printable
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.devices import device_in_words
from hf_calib.trainer.trainer import CalibMixin
from hf_calib.types import Examples

logger = logging.getLogger(__name__)


_IN_A_LINE = ("nll", "accuracy", "confidence", "ece", "macro_f1", *TEXT_METRICS)
_SLOW_FIRST_STEPS, _SECONDS_TO_TIME, _LONG_WAIT = 3, 10, 600


@contextmanager
def library_silenced(args: CalibArguments) -> Iterator[None]:
    """Transformers' notes are for whoever wrote the recipe. `--log_level warning` brings them back."""
    library = transformers.utils.logging
    verbosity, shows_bars = library.get_verbosity(), library.is_progress_bar_enabled()
    of_hub = huggingface_hub.logging.get_verbosity()
    if args.log_level == "passive":
        library.set_verbosity_error()
        huggingface_hub.logging.set_verbosity_error()
    library.disable_progress_bar()
    try:
        yield
    finally:
        library.set_verbosity(verbosity)
        huggingface_hub.logging.set_verbosity(of_hub)
        if shows_bars:
            library.enable_progress_bar()


def show_progress(trainer: CalibMixin) -> None:
    """In place of the stock callbacks, which print dictionaries."""
    for kind in (PrinterCallback, ProgressCallback, _Progress):
        trainer.remove_callback(kind)
    trainer.shows_plan = True
    if trainer.args.process_index == 0:
        trainer.add_callback(_Progress(trainer))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def plan_of(trainer: CalibMixin) -> str:
    args, state, model = trainer.args, trainer.state, base_model(trainer.model)
    sizes = [(getattr(part, "ds_numel", part.numel()), part.requires_grad) for part in trainer.model.parameters()]
    total, trained = sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)
    weights = f"{total:,} weights" + ("" if trained == total else f", of which {trained:,} are trained")
    datasets = {"training": trainer.train_dataset, "validation": trainer.eval_dataset}
    start, prior = args.label_smoothing_factor, args.smoothing_prior.replace("_", " ")
    smoothing = {
        "auto": f"ε from {start:g}, steered by the validation data, toward the {prior} prior",
        "constant": f"ε = {start:g}, toward the {prior} prior" if start else "none",
    }.get(args.smoothing_schedule, f"ε from {args.smoothing_start:g} to {start:g}, toward the {prior} prior")
    tokens = args.max_tokens_per_batch
    batch = f"up to {tokens:,} tokens" if tokens else f"{args.per_device_train_batch_size:,} rows"
    lines = {
        "model": f"{printable(getattr(model, 'name_or_path', '') or f'a new {type(model).__name__}')}, with {weights}",
        "rows": ", ".join(f"{len(rows):,} for {name}" for name, rows in datasets.items() if has_length(rows)),
        "device": device_in_words(args),
        "steps": f"{state.max_steps:,}, of {batch}, at a learning rate of up to {args.learning_rate:g}",
        "smoothing": smoothing,
        "R-Drop": f"two passes a step, with a weight of {args.rdrop_weight:g}" if args.rdrop_weight else "",
        "head": trainer.record.head_in_words,
        "loss": "fused, so the full logits are never held" if trainer.uses_fused_loss else "from the full logits",
        "passes": trainer.graphs.in_words if is_cuda(args.device) else "",
    }
    return "\n".join(f"  {name:<10} {text}" for name, text in lines.items() if text)


def expected_time(seconds: float, args: CalibArguments) -> str:
    """The plan's last line, once some steps have been timed."""
    line = f"  {'time':<10} about {duration(seconds)} of training"
    if seconds < _LONG_WAIT or args.max_steps > 0 or args.num_train_epochs < 2:
        return line
    return f"{line}. For a quicker run and a weaker model: --num_train_epochs {max(1, int(args.num_train_epochs // 3))}"


class _Progress(TrainerCallback):
    """Without a terminal there is no bar, and each logged step gets a plain line."""

    def __init__(self, trainer: CalibMixin) -> None:
        self._trainer = trainer
        self._bar: Any = None
        self._is_training, self._started_at, self._first_step = False, 0.0, 0
        self._timed_from: float | None = None

    def _say(self, line: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            logger.info(line)

    def _open_bar(self, title: str, total: int | None, done: int = 0) -> None:
        form = "{desc} {percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
        self._bar = tqdm(desc=title, total=total, initial=done, bar_format=form if total else None, leave=False)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_train_begin(
        self, args: CalibArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._say(plan_of(self._trainer))
        self._is_training, self._started_at, self._first_step = True, time.monotonic(), state.global_step
        if not args.disable_tqdm:
            self._open_bar("Training", state.max_steps, state.global_step)

    def on_step_end(self, args: CalibArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if self._bar is not None:
            self._bar.update(state.global_step - self._bar.n)
        steps, now = state.global_step - self._first_step, time.monotonic()
        if steps == _SLOW_FIRST_STEPS:
            self._timed_from = now
        elif self._timed_from is not None and now - self._timed_from > _SECONDS_TO_TIME:
            each, self._timed_from = (now - self._timed_from) / (steps - _SLOW_FIRST_STEPS), None
            self._say(expected_time(each * (state.max_steps - state.global_step), args))

    def on_log(
        self,
        args: CalibArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: object,
    ) -> None:
        step = f"step {state.global_step:,} of {state.max_steps:,}"
        if "loss" in logs and self._bar is not None:
            self._bar.set_postfix_str(f"loss {logs['loss']:.3f}")
        elif "loss" in logs:
            each = (time.monotonic() - self._started_at) / max(1, state.global_step - self._first_step)
            smoothing = f", ε {logs['smoothing']:.3f}" if "smoothing" in logs else ""
            left = duration(each * (state.max_steps - state.global_step))
            self._say(f"  {step}: loss {logs['loss']:.3f}{smoothing}, {left} left")
        elif names := [name for name in _IN_A_LINE if f"eval_{name}" in logs]:
            figures = ", ".join(f"{metric_title(name)} {figure(logs[f'eval_{name}'], name)}" for name in names)
            self._say(f"  {step}, validation: {figures}")

    def on_prediction_step(
        self,
        args: CalibArguments,
        state: TrainerState,
        control: TrainerControl,
        eval_dataloader: Examples = None,
        **kwargs: object,
    ) -> None:
        if not self._is_training and not args.disable_tqdm:
            if self._bar is None:
                self._open_bar("Measuring", len(eval_dataloader) if has_length(eval_dataloader) else None)
            self._bar.update()

    def on_predict(self, *args: object, **kwargs: object) -> None:
        if not self._is_training:
            self._close_bar()

    on_evaluate = on_predict

    def on_train_end(
        self, args: CalibArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._close_bar()
        self._is_training = False
        early = " It stopped early." if state.global_step < state.max_steps else ""
        self._say(f"Trained in {duration(time.monotonic() - self._started_at)}.{early}")
