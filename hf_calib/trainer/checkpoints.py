"""One run's checkpoints: writing each whole, resuming from one, averaging the last, and dropping the old."""

import copy
import json
import logging
import math
import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, TrainerState
from transformers.trainer_utils import has_length

from hf_calib.calibration.record import Record
from hf_calib.data.batching import Stream
from hf_calib.data.models import without_wrappers
from hf_calib.data.source import seeded
from hf_calib.errors import InputError
from hf_calib.io.folder import (
    PREFIX,
    RECORD_NAME,
    STATE_NAME,
    CheckpointMetadata,
    RunFolder,
    all_checkpoints,
    checkpoint_to_resume,
    put_in_place,
    remove,
    step_of,
)
from hf_calib.modeling import ranks
from hf_calib.trainer.arguments import COUNTED_PRIORS, COUNTING_SETTINGS, HEAD_SETTINGS, CalibArguments
from hf_calib.trainer.preflight import saves_derived_prompts
from hf_calib.types import Json, Settings

logger = logging.getLogger(__name__)

_STREAM_POSITION_NAME = "stream_position.json"
OWN_LOSS = "own_loss"
_AFRESH = "Or start a new run from its weights, by giving it as the model."


class Checkpointer:
    """Each `train()` has its own. `request` is its `resume_from_checkpoint`."""

    def __init__(self, args: CalibArguments, request: str | Path | bool | None = None) -> None:
        self._args = args
        self.resumed_from = checkpoint_to_resume(request, args.output_dir) if request else None
        earlier = CheckpointMetadata.of(self.resumed_from) if self.resumed_from else CheckpointMetadata()
        self.identity = replace(earlier, run=earlier.run or uuid.uuid4().hex)
        self._latest = self.resumed_from
        self._stream: Stream | None = None
        self._position = {"epoch": 0, "batches": 0}
        stored = self.resumed_from and not args.ignore_data_skip and self.resumed_from / _STREAM_POSITION_NAME
        self._resumed_position = json.loads(stored.read_bytes()) if stored and stored.exists() else None

    def check_classes(self, model: PreTrainedModel) -> None:
        if self.resumed_from is not None and model is not None:
            check_same_classes(self.resumed_from, self.identity.classes, without_wrappers(model))

    def carried_prior(self, objective: Json, given_prior: Tensor | None) -> Tensor | None:
        """The checkpoint's counted prior, if it still applies. A changed objective is warned of."""
        return prior_to_carry_over(self.resumed_from, objective, given_prior) if self.resumed_from else None

    def start(self, loader: DataLoader, fingerprint: Json, model: PreTrainedModel) -> None:
        if self.resumed_from is not None and not self._args.ignore_data_skip:
            check_same_data(self.resumed_from, self.identity.data, fingerprint)
        self.identity = replace(self.identity, data=fingerprint, classes=classes_of(model))
        self._stream = loader.dataset if isinstance(loader.dataset, Stream) and not has_length(loader) else None
        if self._stream is not None and self._resumed_position:
            self._stream.resume_in(self._resumed_position["epoch"])

    def batches_to_skip(self, by_stock_count: int) -> int:
        """The stock count assumes that a stream never started over."""
        if self._stream is None or not self._resumed_position:
            return by_stock_count
        self._position = self._resumed_position
        return self._position["batches"]

    def note_batches(self, number: int) -> None:
        if self._stream is not None:
            before = self._position["batches"] if self._position["epoch"] == self._stream.epoch else 0
            self._position = {"epoch": self._stream.epoch, "batches": before + number}

    def write(
        self, path: Path, state: TrainerState, write_as_stock: Callable[[Path], Path], steering: Json | None
    ) -> Path:
        """Stage a checkpoint on all ranks, and move it into the folder `path` once it is whole."""
        folder, final, is_writer = RunFolder(path), path / f"{PREFIX}{state.global_step}", self._args.should_save
        with ExitStack() as held:
            with ranks.failing_together():
                if is_writer:
                    held.enter_context(folder.locked())
                    folder.clear_staging()
            with folder.explaining_failure(final.name):
                written = write_as_stock(folder.staging)
            best = path / f"{PREFIX}{state.best_global_step}"
            if best == final or best.exists():
                state.best_model_checkpoint = str(best)
            with ranks.failing_together():
                pass  # Every rank's random state is written by now.
            with ranks.failing_together(), folder.explaining_failure(final.name):
                if is_writer:
                    self._complete(written, path, state, steering)
                    is_update = self._latest is not None and final.exists() and final.samefile(self._latest)
                    put_in_place(written, final, is_update)
                    shutil.rmtree(folder.staging)
        self._latest = final
        return final

    def _complete(self, written: Path, path: Path, state: TrainerState, steering: Json | None) -> None:
        state.save_to_json(str(written / STATE_NAME))
        if self._stream is not None:
            (written / _STREAM_POSITION_NAME).write_text(json.dumps(self._position), encoding="utf-8")
        serial = 1 + max((CheckpointMetadata.of(other).serial for other in all_checkpoints(path)), default=0)
        replace(self.identity, serial=serial, steering=steering).save(written)

    def own_checkpoints(self, path: Path) -> list[Path]:
        return [each for each in all_checkpoints(path) if CheckpointMetadata.of(each).run == self.identity.run]

    def drop_old(self, path: Path, best: str | None, is_over: bool = False) -> None:
        """Keep `save_total_limit` of this run's checkpoints, the best and the latest first. Others' are left alone."""
        limit = self._args.save_total_limit
        if not self._args.should_save or not limit or limit < 0:
            return
        own = self.own_checkpoints(path)
        newest_first = [checkpoint for checkpoint in reversed(own) if (checkpoint / STATE_NAME).exists()]
        protected = [checkpoint for checkpoint in own if best and checkpoint.name == Path(best).name]
        if not (is_over and protected):
            protected += newest_first[:1]
        kept = list(dict.fromkeys(protected + newest_first))[: max(limit, len({*protected}))]
        for checkpoint in own:
            if checkpoint not in kept:
                remove(checkpoint)


def prior_to_carry_over(checkpoint: Path, objective: Json, given_prior: torch.Tensor | None) -> torch.Tensor | None:
    """Say how the objective differs from the checkpoint's, and return its unigram prior if that still applies."""
    then = Record.find(checkpoint) or Record()
    names = [name for name in then.objective | objective if name != OWN_LOSS]
    changed = [name for name in names if then.objective.get(name) != objective.get(name)]
    if {*changed} & {*HEAD_SETTINGS}:
        settings = ", ".join(f"{name}={then.objective.get(name)}" for name in HEAD_SETTINGS)
        raise InputError(f"{checkpoint} was trained with {settings}. Resuming needs the same head. {_AFRESH}")
    if not then.objective:
        logger.warning(f"{checkpoint} has no {RECORD_NAME}, so its objective cannot be compared with this run's.")
        return None
    changes = [
        f"{name} was {then.objective.get(name, 'off')} and is now {objective.get(name, 'off')}" for name in changed
    ]
    both_given = then.objective.get("smoothing_prior") == "given" and given_prior is not None
    if both_given and not np.array_equal(then.prior, given_prior):  # type: ignore[arg-type]
        changes.append("the given prior has other values")
    if changes:
        logger.warning(f"Resuming under a different objective: {'; '.join(changes)}. The new settings apply.")
    same_counting = not {*changed} & {*COUNTING_SETTINGS} and objective["smoothing_prior"] in COUNTED_PRIORS
    return torch.from_numpy(then.prior) if same_counting and then.prior is not None else None


def classes_of(model: PreTrainedModel) -> list[str]:
    names = getattr(getattr(model, "config", None), "id2label", None) or {}
    return [names[label] for label in sorted(names)]


def check_same_classes(checkpoint: Path, stored: list[str] | None, model: PreTrainedModel) -> None:
    """A checkpoint of the first release, or of the stock trainer, names them only in its config."""
    if stored is None and (checkpoint / "config.json").is_file():
        names = json.loads((checkpoint / "config.json").read_bytes()).get("id2label") or {}
        stored = [names[label] for label in sorted(names, key=int)] or None
    now = classes_of(model)
    if stored is not None and stored != now:
        gone, new = [name for name in stored if name not in now], [name for name in now if name not in stored]
        change = (
            f"{gone[:8] or 'none'} are gone, and {new[:8] or 'none'} are new" if gone or new else "their order differs"
        )
        raise InputError(f"{checkpoint} was trained on other classes: {change}. Resume with the same data. {_AFRESH}")


def check_same_data(checkpoint: Path, then: Settings | None, now: Settings) -> None:
    changed = [name for name in now if then is not None and then.get(name, now[name]) != now[name]]
    if then is not None and changed:
        change = f"it had {then['rows']} rows, and now has {now['rows']}"
        if "rows" not in changed:
            change = f"{', '.join(changed)} changed, in value or in order"
        raise InputError(
            f"{checkpoint} was trained on other data: {change}. Resume with the same data, or set ignore_data_skip "
            f"to go on with this data on purpose. {_AFRESH}"
        )


def load_unusual_weights(checkpoint: Path, model: PreTrainedModel) -> bool:
    """Returns False, having done nothing, where the stock trainer loads them rightly."""
    learns_prompts = bool(getattr(model, "prompt_encoder", None))
    if (checkpoint / "adapter_model.safetensors").is_file() and (learns_prompts or has_injected_adapter(model)):
        _load_adapter(checkpoint, model)
    elif _has_renamed_weights(checkpoint, model):
        with seeded(0):
            saved = type(model).from_pretrained(
                checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype, use_kernels=False
            )
        model.load_state_dict(saved.state_dict())
    else:
        return False
    return True


def _load_adapter(checkpoint: Path, model: PreTrainedModel) -> None:
    from peft import set_peft_model_state_dict

    if saves_derived_prompts(model):
        raise InputError(f"PEFT saved only the output of this prompt encoder, so {checkpoint} cannot be resumed.")
    weights = load_file(checkpoint / "adapter_model.safetensors")
    if has_injected_adapter(model):
        weights = {name.removeprefix("base_model.model."): values for name, values in weights.items()}
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if unexpected := set_peft_model_state_dict(model, weights, active[0]).unexpected_keys:
        unexpected = [name for name in unexpected if name != "prompt_embeddings"]
    if unexpected:
        raise InputError(f"{checkpoint} holds another adapter than the model has: it has {unexpected[0]} too.")


def _has_renamed_weights(checkpoint: Path, model: PreTrainedModel) -> bool:
    """Transformers saves some families, such as Mixtral and ViT, under older names, which its trainer then skips."""
    if not isinstance(model, PreTrainedModel):
        return False
    names: set[str] = set()
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, "pt") as saved:
            names.update(saved.keys())
    return not names <= model.state_dict().keys()


def check_enough_checkpoints(args: CalibArguments, epochs: int, max_steps: int) -> None:
    wanted = args.average_checkpoints
    if not wanted:
        return
    between = math.ceil(args.save_steps * max_steps) if args.save_steps < 1 else args.save_steps
    written = {"epoch": epochs, "steps": math.ceil(max_steps / between)}.get(args.save_strategy.value, 0)
    if written < wanted:
        raise InputError(
            f"average_checkpoints is {wanted}, and this run of {max_steps:,} steps saves {written}. Save more often, "
            "with save_strategy 'steps' and a lower save_steps."
        )
    if args.save_total_limit and args.save_total_limit < wanted:
        raise InputError(
            f"average_checkpoints is {wanted}, and save_total_limit keeps only {args.save_total_limit}. Raise that."
        )


@torch.no_grad()
def average(
    model: nn.Module, checkpoints: list[Path], last_step: int, count: int, load: Callable[[Path], None]
) -> None:
    """Of the `count` checkpoints up to `last_step`, which is the best one's where that is kept."""
    whole = [path for path in checkpoints if step_of(path) <= last_step and (path / STATE_NAME).exists()]
    chosen = sorted(whole, key=step_of)[-count:]
    sums: dict[str, Tensor] = {}
    for checkpoint in chosen:
        load(checkpoint)
        for name, values in _learned(model).items():
            sums[name] = values.to("cpu", torch.float32, copy=True) + sums.get(name, 0)
    for name, values in _learned(model).items() if chosen else ():
        values.copy_(sums[name] / len(chosen))
    names = ", ".join(checkpoint.name for checkpoint in chosen)
    if len(chosen) < count:
        logger.warning(f"Only {len(chosen)} checkpoints reach up to step {last_step}, so the mean is of: {names}.")
    else:
        logger.info(f"The weights are the mean of {names}.")


def _learned(model: nn.Module) -> dict[str, Tensor]:
    statistics = {name: values for name, values in model.named_buffers() if name.endswith(("_mean", "_var"))}
    return {name: values for name, values in model.named_parameters() if values.requires_grad} | statistics


def has_injected_adapter(model: PreTrainedModel) -> bool:
    """From Transformers' own `add_adapter`, which leaves the model's class as it was."""
    return bool(vars(model).get("_hf_peft_config_loaded"))
