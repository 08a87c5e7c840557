"""One run's checkpoints: which to resume from, writing each whole, and dropping its own old ones."""

import json
import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from hf_calib.data.loading import Stream
from hf_calib.data.models import without_wrappers
from hf_calib.io import checkpoints
from hf_calib.io.checkpoints import PREFIX, STATE_NAME, Identity
from hf_calib.io.folder import RunFolder
from hf_calib.run import ranks
from hf_calib.trainer import resuming

_STREAM_POSITION_NAME = "stream_position.json"


class Checkpointer:
    """Each `train()` has its own. `request` is its `resume_from_checkpoint`."""

    def __init__(self, args: Any, request: Any = None) -> None:
        self._args = args
        self.resumed_from = checkpoints.checkpoint_to_resume(request, args.output_dir) if request else None
        earlier = Identity.of(self.resumed_from) if self.resumed_from else Identity()
        self.identity = replace(earlier, run=earlier.run or uuid.uuid4().hex)
        self._latest = self.resumed_from
        self._stream: Stream | None = None
        self._position = {"epoch": 0, "batches": 0}
        stored = self.resumed_from and not args.ignore_data_skip and self.resumed_from / _STREAM_POSITION_NAME
        self._resumed_position = json.loads(stored.read_bytes()) if stored and stored.exists() else None

    def check_classes(self, model: Any) -> None:
        if self.resumed_from is not None and model is not None:
            resuming.check_same_classes(self.resumed_from, self.identity.classes, without_wrappers(model))

    def carried_prior(self, objective: dict[str, Any], given_prior: Any) -> Any:
        """The checkpoint's counted prior, if it still applies. A changed objective is warned of."""
        return resuming.prior_to_carry_over(self.resumed_from, objective, given_prior) if self.resumed_from else None

    def start(self, loader: DataLoader, fingerprint: dict[str, Any], model: Any) -> None:
        if self.resumed_from is not None and not self._args.ignore_data_skip:
            resuming.check_same_data(self.resumed_from, self.identity.data, fingerprint)
        self.identity = replace(self.identity, data=fingerprint, classes=resuming.classes_of(model))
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
        self, path: Path, state: Any, write_as_stock: Callable[[Path], Path], steering: dict[str, Any] | None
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
                    checkpoints.put_in_place(written, final, is_update)
                    shutil.rmtree(folder.staging)
        self._latest = final
        return final

    def _complete(self, written: Path, path: Path, state: Any, steering: dict[str, Any] | None) -> None:
        state.save_to_json(str(written / STATE_NAME))
        if self._stream is not None:
            (written / _STREAM_POSITION_NAME).write_text(json.dumps(self._position), encoding="utf-8")
        serial = 1 + max((Identity.of(other).serial for other in checkpoints.all_checkpoints(path)), default=0)
        replace(self.identity, serial=serial, steering=steering).save(written)

    def own_checkpoints(self, path: Path) -> list[Path]:
        return [each for each in checkpoints.all_checkpoints(path) if Identity.of(each).run == self.identity.run]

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
                checkpoints.remove(checkpoint)
