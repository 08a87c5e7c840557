"""Checkpoints that are whole or absent, and what is checked on resuming from one."""

import copy
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_calib.data.source import seeded
from hf_calib.errors import InputError, StorageError
from hf_calib.reporting.record import RECORD_NAME, Record
from hf_calib.training.arguments import COUNTED_PRIORS, MACS_SETTINGS, class_terms_in_use

logger = logging.getLogger(__name__)

STAGING_NAME = "_saving"  # The Hub upload skips names that start with an underscore.
_STREAM_POSITION_NAME = "stream_position.json"
_UNIGRAM_SETTINGS = ("smoothing_prior", "prior_pseudo_count", "prior_exponent", "prior_max_stream_rows")
_HEAD_SETTINGS = ("head_temperature", "head_norm")
_SCHEDULE_SETTINGS = ("label_smoothing_factor", "smoothing_schedule", "smoothing_start", "smoothing_ramp_steps")


def objective_settings(args: Any, prior_is_given: bool, has_teacher: bool) -> dict[str, Any]:
    """The settings of each part of the objective that is on."""
    names = [*_SCHEDULE_SETTINGS, *class_terms_in_use(args)]
    names += _UNIGRAM_SETTINGS if args.smoothing_prior in COUNTED_PRIORS else ()
    names += MACS_SETTINGS if args.macs else ()
    names += _HEAD_SETTINGS if args.head_temperature else ()
    names += ("distill_weight", "distill_temperature") if has_teacher and args.distill_weight else ()
    settings = {name: getattr(args, name) for name in names}
    return {**settings, "smoothing_prior": "given" if prior_is_given else args.smoothing_prior}


def whole_checkpoints(folder: str | Path) -> list[Path]:
    """Oldest first. The stock trainer writes its state last, so that marks a whole one of its checkpoints too."""
    found = [state.parent for state in Path(folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")]
    steps = {path: path.name.rpartition("-")[2] for path in found}
    return sorted((path for path in found if steps[path].isdigit()), key=lambda path: int(steps[path]))


def checkpoint_to_resume(request: str | os.PathLike | bool, output_dir: str) -> Path:
    whole = whole_checkpoints(output_dir)
    if request is True:
        if not whole:
            raise InputError(f"{output_dir} holds no whole checkpoint to resume from. Start the run afresh.")
        return whole[-1]
    if not Path(str(request), TRAINER_STATE_NAME).is_file():
        advice = f"The last whole one is {whole[-1]}." if whole else f"It would hold a {TRAINER_STATE_NAME}."
        raise InputError(f"{request} is not a whole checkpoint. {advice}")
    return Path(str(request))


def prior_to_carry_over(checkpoint: Path, now: Record) -> torch.Tensor | None:
    """Say how the objective differs from the checkpoint's, and return its unigram prior if that still applies."""
    then = Record.load(checkpoint) if (checkpoint / RECORD_NAME).exists() else Record({})
    changed = [name for name in then.objective | now.objective if then.objective.get(name) != now.objective.get(name)]
    if {*changed} & {*_HEAD_SETTINGS}:
        settings = ", ".join(f"{name}={then.objective.get(name)}" for name in _HEAD_SETTINGS)
        raise InputError(
            f"{checkpoint} was trained with {settings}. Resuming needs the same head; or start a new run from it."
        )
    if not then.objective:
        logger.warning(f"{checkpoint} has no {RECORD_NAME}, so its objective cannot be compared with this run's.")
        return None
    changes = [
        f"{name} was {then.objective.get(name, 'off')} and is now {now.objective.get(name, 'off')}" for name in changed
    ]
    both_given = then.objective.get("smoothing_prior") == now.objective["smoothing_prior"] == "given"
    if both_given and then.prior is not None and now.prior is not None and not torch.equal(then.prior, now.prior):
        changes.append("the given prior has other values")
    if changes:
        logger.warning(f"Resuming under a different objective: {'; '.join(changes)}. The new settings apply.")
    same_counting = all(then.objective.get(name) == now.objective.get(name) for name in _UNIGRAM_SETTINGS)
    return then.prior if same_counting and now.objective["smoothing_prior"] in COUNTED_PRIORS else None


def save_stream_position(checkpoint: Path, epoch: int, batches: int) -> None:
    (checkpoint / _STREAM_POSITION_NAME).write_text(json.dumps({"epoch": epoch, "batches": batches}), encoding="utf-8")


def load_stream_position(checkpoint: Path) -> dict[str, int] | None:
    path = checkpoint / _STREAM_POSITION_NAME
    return json.loads(path.read_bytes()) if path.exists() else None


@contextmanager
def staged(staging: Path, what: str, run_folder: str | Path) -> Iterator[None]:
    """Explain a write under `staging` that the disk refuses, and give the space back."""
    try:
        yield
    except Exception as error:
        # safetensors, tokenizers and torch.save each report a failed write as an error of their own.
        signs = ("os error", "file write failed", "unexpected pos", "iostream error")
        if not isinstance(error, OSError | SafetensorError) and not any(sign in str(error) for sign in signs):
            raise
        shutil.rmtree(staging, ignore_errors=True)
        whole = whole_checkpoints(run_folder)
        state = f"{whole[-1]} is still whole: resume from it" if whole else "Nothing saved earlier was touched. Go on"
        raise StorageError(
            f"Could not write {what} in {run_folder}; the disk may be full ({str(error).splitlines()[0]}). "
            f"{state} once there is space."
        ) from error


def _flush(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def publish_folder(written: Path, final: Path) -> None:
    """Move a finished folder into place in one step."""
    _flush(written)
    if final.exists():
        final.rename(written.with_name("replaced"))
    written.rename(final)


def publish_files(written: Path, folder: Path) -> None:
    """Move finished files into a folder that holds other things too, each in one step."""
    _flush(written)
    files = [path for path in written.rglob("*") if path.is_file()]
    if any(path.match("model*.safetensors") for path in files):
        # Weights that were sharded differently before would be loaded in place of the new ones.
        for stale in (*folder.glob("model-*-of-*.safetensors"), *folder.glob("model.safetensors*")):
            if not (written / stale.name).exists():
                stale.unlink()
    for path in files:
        target = folder / path.relative_to(written)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)


def has_renamed_weights(checkpoint: str, model: Any) -> bool:
    """Transformers saves some families, such as Mixtral and ViT, under older names, which its trainer then skips."""
    if not isinstance(model, PreTrainedModel):
        return False
    names: set[str] = set()
    for path in Path(checkpoint).glob("model*.safetensors"):
        with safe_open(path, "pt") as saved:
            names.update(saved.keys())
    return not names <= model.state_dict().keys()


def load_renamed_weights(checkpoint: str, model: Any) -> None:
    with seeded(0):
        saved = type(model).from_pretrained(checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype)
    model.load_state_dict(saved.state_dict())
