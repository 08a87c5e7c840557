"""Whether a training run replays its steps. All ranks begin together, and give it up together."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch import Tensor, nn

from hf_calib.data.batching import TokenBudget, covering_shapes
from hf_calib.data.models import prepare_model_inputs
from hf_calib.data.source import Source, seeded
from hf_calib.errors import InputError, TrainingError
from hf_calib.modeling import ranks
from hf_calib.modeling.memory import is_cuda
from hf_calib.trainer.arguments import CalibArguments
from hf_calib.trainer.graphs.capture import NotReplayable, on_capture_stream, reason_of
from hf_calib.trainer.graphs.padding import Padding, can_be_padded
from hf_calib.trainer.graphs.rehearsal import rehearse
from hf_calib.trainer.graphs.replay import Replay, holds_only_tensors, replaying_steps
from hf_calib.trainer.objectives.tokens import TokenObjective

logger = logging.getLogger(__name__)

MOST_SHAPES, _FEWEST_BATCHES = 16, 32


def obstacle_in_run(args: CalibArguments, batches: int) -> str:
    """What can be told without the model, for a run of so many `batches`. Empty if there is none."""
    if args.cuda_graphs is False:
        return "cuda_graphs is false"
    if not is_cuda(args.device):
        return f"the device is {args.device.type}"
    if args.cuda_graphs == "auto" and batches < _FEWEST_BATCHES:
        return "the run is too short for them to pay"
    return ""


class GraphedTraining:
    """Each `train()` has its own.

    Attributes:
        replay: None while training is eager.
        why_eager: Empty once a rehearsal has passed, unless the graphs are given up later.
    """

    def __init__(self, args: CalibArguments) -> None:
        self._args = args
        self.replay: Replay | None = None
        self.why_eager = "training has not started"
        self._held = ExitStack()

    @property
    def in_words(self) -> str:
        return f"no CUDA graphs, since {self.why_eager}" if self.why_eager else "replayed from CUDA graphs"

    def refuse(self, reason: str) -> None:
        self.why_eager = reason
        if self._args.cuda_graphs is True:
            raise InputError(f"cuda_graphs is true, but the steps cannot be replayed, since {reason}. Set it to auto.")

    def rehearse(
        self, model: nn.Module, objective: TokenObjective, source: Source, budget: TokenBudget | None, rows: int
    ) -> None:
        """A batch holds `rows`, unless there is a `budget`."""
        replay, reason = None, ""
        try:
            replay = self._rehearsed(model, objective, source, budget, rows)
        except Exception as error:  # If it is the model's or the data's own, eager training will raise it again.
            reason = reason_of(error)
        reason = next(filter(None, ranks.all_gather_object(reason)), "")
        self.replay, self.why_eager = None if reason else replay, reason
        del replay
        torch.cuda.empty_cache()  # No other stream could use what the rehearsal's has cached.
        if reason:
            self.refuse(reason)

    def _rehearsed(
        self, model: nn.Module, objective: TokenObjective, source: Source, budget: TokenBudget | None, rows: int
    ) -> Replay:
        args = self._args
        with seeded(0):
            batch = next(source.batches(rows)) if budget is None else source.collate(source.rows(budget.batches(0)[0]))
        if not holds_only_tensors(batch):
            raise NotReplayable("its batches hold more than tensors")
        objective.count_targets(batch)  # On a GPU, a label outside the vocabulary would end the process.
        columns, batch = set(batch), prepare_model_inputs(model, dict(batch), pads_left=False)
        padding = None
        if can_be_padded(model, objective.behaviour, batch):
            planned = None if budget is None else covering_shapes(budget.shapes(), MOST_SHAPES)
            padding = Padding(model, objective.behaviour, planned, rows if budget is None else 1)
        replay = Replay(model, objective, args, padding, columns)
        rehearse(replay, batch, args.device, args.mixed_precision == "bf16", must_pay=args.cuda_graphs == "auto")
        return replay

    def wrapping(self) -> AbstractContextManager[None]:
        """For DDP, which ties the weights' gradients to the stream that it is built on."""
        if self.replay is None or self._args.world_size == 1:
            return nullcontext()
        return on_capture_stream(self._args.device)

    def take_over(self, optimizer: torch.optim.Optimizer, wrapped_model: nn.Module) -> None:
        if self.replay is not None:
            self._held.callback(self.replay.gradients.detach)
            self._held.callback(self.replay.drop_graphs)
            self._held.callback(vars(wrapped_model).pop, "zero_grad", None)
            self._held.enter_context(replaying_steps(optimizer, self._args.device))

    def before_pass(self, starts_update: bool) -> Replay | None:
        """The replay that the next pass goes through, if any."""
        if self.replay is None:
            return None
        self.replay.follow_the_model()
        if starts_update and ranks.all_reduce_on_host([bool(self.replay.obstacle)], self._args)[0]:
            self.why_eager = next(filter(None, ranks.all_gather_object(self.replay.obstacle)))
            self.close()
            if self._args.cuda_graphs is True:
                raise TrainingError(
                    f"cuda_graphs is true, but the steps can no longer be replayed, since {self.why_eager}. Set it to "
                    "auto, and resume from the last checkpoint."
                )
            logger.info(f"Training goes on with {self.in_words}.")
        return self.replay

    def finish_gradients(self, wrapped_model: nn.Module) -> Tensor:
        """Of an update. Returns their norm."""
        assert self.replay is not None
        self.replay.gradients.zero_in_place_of(wrapped_model)
        return self.replay.gradients.share_and_clip(self._args.max_grad_norm)

    def close(self) -> None:
        if self.replay is not None:
            self._held.close()
            self.replay = None
            torch.cuda.empty_cache()
