"""Ends a run cleanly: before a NaN reaches the weights, and after a checkpoint when it is asked to stop."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerControl, TrainerState

from hf_calib.errors import TrainingError
from hf_calib.io.folder import whole_checkpoints
from hf_calib.modeling import ranks
from hf_calib.modeling.memory import is_cuda
from hf_calib.modeling.sharding import local_shard
from hf_calib.trainer.arguments import CalibArguments

logger = logging.getLogger(__name__)

# Under float16, an overflow only skips the step. So many in a row are no longer bad luck.
_MOST_SKIPPED_STEPS = 50


class Stopped(SystemExit):
    """Training ended on a signal, after writing `checkpoint`. The exit status is the signal's usual one."""

    def __init__(self, signal_number: int, checkpoint: Path) -> None:
        super().__init__(128 + signal_number)
        self.checkpoint = checkpoint


class _Brake:
    """From the first NaN on, a fused optimiser skips its steps. So the host need not wait to learn of it."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._is_on = vars(optimizer)["found_inf"] = torch.zeros((), dtype=torch.float32, device=device)
        self._skipped_steps = torch.zeros_like(self._is_on)
        self._on_host = torch.zeros((), dtype=torch.float32).pin_memory()

    def note(self, is_bad: Tensor) -> None:
        self._is_on.masked_fill_(is_bad, 1)
        self._skipped_steps += self._is_on
        self._on_host.copy_(self._is_on, non_blocking=True)

    @property
    def is_known_to_be_on(self) -> bool:
        """True from a few steps after the NaN, when the device has got that far."""
        return bool(self._on_host)

    def skipped_steps(self) -> int:
        """This waits for the device."""
        return int(self._skipped_steps)


class Guard(TrainerCallback):
    """`explain_nan` may raise a better error than ours."""

    def __init__(self, folder: Path, scales_loss: bool, explain_nan: Callable[[], None] = lambda: None) -> None:
        self._folder, self._tolerated = folder, _MOST_SKIPPED_STEPS if scales_loss else 0
        self._explain_nan = explain_nan
        self._loss: Tensor | None = None
        self._last_finite: Tensor | float = 0.0
        self._bad_steps = 0
        self._brake: _Brake | None = None
        self._signal: int | None = None
        self._is_stopping = False

    @contextmanager
    def braking(self, optimizer: Optimizer, device: torch.device) -> Iterator[None]:
        """For weights that lie whole on one device. A scaler has its own use for `found_inf`."""
        if self._tolerated or not is_cuda(device) or not skips_on_request(optimizer):
            yield
            return
        self._brake = _Brake(optimizer, device)
        try:
            yield
        finally:
            vars(optimizer).pop("found_inf", None)

    def note_loss(self, loss: Tensor) -> None:
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()

    def note_gradient_norm(self, norm: Tensor | float | None, device: torch.device) -> None:
        """A gradient can be NaN though its loss is not."""
        if isinstance(norm, Tensor):
            loss = self._loss
            self._loss = local_shard(norm).to(device) if loss is None else loss + local_shard(norm).to(loss.device)

    def loggable(self, loss: Tensor) -> Tensor:
        """The latest finite loss. Unlike the stock filter, this does not wait for the device."""
        self._last_finite = torch.where(loss.isfinite(), loss, self._last_finite)
        return self._last_finite

    def on_pre_optimizer_step(
        self, args: CalibArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        loss, self._loss = torch.zeros((), device=args.device) if self._loss is None else self._loss, None
        is_bad = ~loss.isfinite().all().to(args.device)
        if self._brake is not None:
            self._brake.note(is_bad)
        is_known_bad = bool(is_bad) if self._brake is None else self._brake.is_known_to_be_on
        bad_ranks, signals = ranks.all_reduce_on_host([is_known_bad, self._signal is not None], args)
        self._is_stopping = bool(signals)
        self._bad_steps = self._bad_steps + 1 if bad_ranks else 0
        if bad_ranks:
            self._check_brake(state.global_step + 1)
            self._stop_for_nan(state.global_step + 1, may_go_on=self._bad_steps <= self._tolerated)

    def _check_brake(self, last_step: int) -> None:
        if self._brake is not None and (skipped := max(ranks.all_gather_object(self._brake.skipped_steps()))):
            self._stop_for_nan(last_step - skipped + 1)

    def _stop_for_nan(self, step: int, may_go_on: bool = False) -> None:
        with ranks.failing_together():
            self._explain_nan()
        if not may_go_on:
            raise self._failure(f"The loss or the gradient of step {step} is NaN or infinite")

    def check_weights(self, model: nn.Module, step: int, device: torch.device) -> None:
        """Before they are saved. An optimiser can spoil them from gradients that are finite."""
        self._check_brake(step)
        faults = torch.zeros(1, dtype=torch.int32, device=device)
        for parameter in model.parameters():
            if parameter.requires_grad and not parameter.is_meta:
                faults += local_shard(parameter).isnan().any().to(device)
        if ranks.all_reduce(faults).item():
            raise self._failure(f"The weights are NaN after step {step}")

    def _failure(self, what: str) -> TrainingError:
        whole = whole_checkpoints(self._folder)
        kept = f"{whole[-1]} is the last good checkpoint." if whole else "There is no checkpoint yet."
        return TrainingError(
            f"{what}, so training has stopped. {kept} "
            "Lower the learning rate, or look for NaN in the data; under fp16, try bf16."
        )

    def on_step_end(self, args: CalibArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if self._is_stopping:
            control.should_save = True
            # A resumed run would go on with the next epoch, and never make this one's evaluation.
            if args.eval_strategy == "epoch" and float(state.epoch).is_integer() and args.eval_delay <= state.epoch:
                control.should_evaluate = True

    def stop_if_asked(self, checkpoint: Path) -> None:
        if self._is_stopping:
            logger.warning(f"Stopped, with nothing lost. To go on: train(resume_from_checkpoint={str(checkpoint)!r})")
            raise Stopped(self._signal or signal.SIGTERM, checkpoint)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """A handler that the program has set itself stays, and a second Ctrl-C acts at once."""
        usual: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        is_main = threading.current_thread() is threading.main_thread()
        caught = [number for number in usual if is_main and signal.getsignal(number) == usual[number]]

        def ask_to_stop(number: int, frame: object) -> None:
            self._signal = number
            if number == signal.SIGINT:
                signal.signal(number, usual[number])
            logger.warning("\nStopping after this step, with a checkpoint.")

        try:
            for number in caught:
                signal.signal(number, ask_to_stop)
            yield
        finally:
            for number in caught:
                signal.signal(number, usual[number])
        if self._signal is not None:
            # It came after the last step. Whoever sent it still expects the program to end.
            signal.raise_signal(self._signal)


def skips_on_request(optimizer: Optimizer) -> bool:
    """Whether it leaves the weights alone while its `found_inf`, a tensor on the device, is 1."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return is_fused and getattr(optimizer, "_step_supports_amp_scaling", False)
