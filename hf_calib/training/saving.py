"""The half of the trainer that writes: models, checkpoints, the model card and the Hub."""

import shutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length, rotate_checkpoints

from hf_calib.data.loading import Stream
from hf_calib.data.models import without_wrappers
from hf_calib.data.source import Source
from hf_calib.metrics.calibration import Reliability
from hf_calib.reporting.card import write_model_card
from hf_calib.reporting.plots import reliability_diagram
from hf_calib.reporting.record import PRIOR_NAME, Record
from hf_calib.training import checkpoints, ranks
from hf_calib.training.head_swap import HeadSwap
from hf_calib.training.hub import Uploads
from hf_calib.training.upstream import UpstreamTrainer, overridden


class SavingTrainer(UpstreamTrainer):
    _is_checkpointing = False
    _head: HeadSwap | None = None
    _resumed_from: str | None = None
    head_temperature: float | None = None
    # Set where a model is only measured: how it was trained, which the arguments then do not describe.
    earlier_record: Record | None = None

    def __init__(self, *, args: Any, **kwargs: Any) -> None:
        self._uploads = Uploads(args)
        self._stream: Stream | None = None
        self._position = (0, 0)  # The stream's epoch, and the batches taken in it.
        self._resumed_position: dict[str, int] | None = None
        # The metrics of the latest evaluation of each split, for as long as the weights stay as they were.
        self._results: dict[str, float] = {}
        self._reliability: tuple[int, Reliability | None] = (0, None)  # With the step at which it was measured.
        self._saved_in: set[Path] = set()
        super().__init__(args=args, **kwargs)

    def _record(self) -> Record:
        raise NotImplementedError

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, its processor, `calibration.json` and the prior. A failed save spares an earlier one."""
        folder = Path(output_dir or self.args.output_dir)
        if self._is_checkpointing:
            self._write_model(folder)
            return
        staging = folder / checkpoints.STAGING_NAME
        if self.args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        with checkpoints.staged(staging, "the model", folder):
            self._write_model(staging)
            if self.args.should_save:
                (folder / PRIOR_NAME).unlink(missing_ok=True)
                checkpoints.publish_files(staging, folder)
                shutil.rmtree(staging)
        if not self.is_in_train:
            self._saved_in.add(folder)
        if self.args.push_to_hub and not _internal_call:
            self._push("Model save")

    def _write_model(self, folder: Path) -> None:
        with self._head.folded() if self._head else nullcontext():
            self._save_stock_model(str(folder))
        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            if self._head and self._is_checkpointing:
                self._head.save(folder)
            # A pickle of the arguments, with the Hub token in it. Nothing reads it back.
            (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)
            self._record().save(folder)

    def _install_head(self, source: Source) -> None:
        if self.args.head_temperature and self._head is None:
            self._head = HeadSwap(self, source, self._resumed_from)
            self._head.install()
            self.head_temperature = self._head.head.temperature

    def _remove_head(self) -> None:
        if self._head is not None:
            self._head.remove()
            # These hold the parameters of the head that is gone.
            self._head = self.optimizer = self.lr_scheduler = None
            self.model_wrapped = self.model

    def _load_weights(self, checkpoint: str, load_as_stock: Callable[[], None]) -> None:
        with self._head.folded() if self._head else nullcontext():
            self._load_stock_weights(checkpoint, load_as_stock)
        if self._head:
            self._head.load(checkpoint)

    def _load_stock_weights(self, checkpoint: str, load_as_stock: Callable[[], None]) -> None:
        model = without_wrappers(self.model)
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled) and checkpoints.has_renamed_weights(
            checkpoint, model
        ):
            checkpoints.load_renamed_weights(checkpoint, model)
        else:
            # Through a compiled model, every name would miss by its prefix.
            with overridden(self, model=self.model if self.is_fsdp_enabled else model):
                load_as_stock()

    def _update_saved_records(self) -> None:
        """Wherever these same weights were saved."""
        for folder in self._saved_in if self.args.should_save else ():
            if folder.is_dir():
                self._record().save(folder)

    def _write_checkpoint(self, model: Any, trial: Any) -> None:
        args, state, run_folder = self.args, self.state, Path(self._run_folder(trial))
        staging, name = run_folder / checkpoints.STAGING_NAME, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        with ranks.failing_together():
            if args.should_save:
                shutil.rmtree(staging, ignore_errors=True)
        with (
            checkpoints.staged(staging, name, run_folder),
            overridden(self, _is_checkpointing=True),
            overridden(args, output_dir=str(staging), save_total_limit=None, push_to_hub=False),
        ):
            self._write_stock_checkpoint(model, trial)
            written = Path(self._run_folder(trial), name)
        self.accelerator.wait_for_everyone()
        best = run_folder / f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}"
        if state.best_global_step == state.global_step or best.exists():
            state.best_model_checkpoint = str(best)
        with ranks.failing_together(), checkpoints.staged(staging, name, run_folder):
            if args.should_save:
                state.save_to_json(str(written / TRAINER_STATE_NAME))
                if self._stream is not None:
                    checkpoints.save_stream_position(written, *self._position)
                checkpoints.publish_folder(written, run_folder / name)
                shutil.rmtree(staging)
                self._drop_old_checkpoints(run_folder)
        if args.push_to_hub and self.is_world_process_zero():
            self.callback_handler.on_push_begin(args, state, self.control)
            self._uploads.push_checkpoint(self.hub_model_id, run_folder / name, state.global_step)

    def _drop_old_checkpoints(self, run_folder: Path) -> None:
        # An upload may still be reading an older one.
        if self.args.should_save and not self._uploads.busy:
            best = self.state.best_model_checkpoint
            rotate_checkpoints(str(run_folder), self.args.save_total_limit, best, use_mtime=True)

    def _find_checkpoint(self, request: Any) -> str | None:
        self._resumed_position = self._resumed_from = None
        if not request:
            return None
        checkpoint = checkpoints.checkpoint_to_resume(request, self.args.output_dir)
        if not self.args.ignore_data_skip:
            self._resumed_position = checkpoints.load_stream_position(checkpoint)
        self._resumed_from = str(checkpoint)
        return self._resumed_from

    def _start_training(self, loader: DataLoader) -> None:
        self._results, self._position, self._reliability, self._saved_in = {}, (0, 0), (0, None), set()
        self._stream = loader.dataset if isinstance(loader.dataset, Stream) and not has_length(loader) else None
        if self._stream is not None and self._resumed_position:
            self._stream.epochs_before_resuming = self._resumed_position["epoch"]

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        # The stock count assumes that a stream never started over.
        if self._stream is not None and self._resumed_position:
            num_batches = self._resumed_position["batches"]
            self._position = (self._resumed_position["epoch"], num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _note_batches(self, number: int) -> None:
        if self._stream is not None:
            epoch, batches = self._position
            self._position = (self._stream.epoch, number + (batches if epoch == self._stream.epoch else 0))

    def _finish_training(self, trial: Any) -> None:
        state = self.state
        restored = self.args.load_best_model_at_end and state.best_model_checkpoint is not None
        step = state.best_global_step if restored else state.global_step
        if self._reliability[0] != step:
            self._reliability = (0, None)
        for entry in state.log_history:
            if entry["step"] == step:
                self._results |= {name: value for name, value in entry.items() if name.startswith("eval_")}
        if self.args.push_to_hub:
            self._uploads.wait()
            self._drop_old_checkpoints(Path(self._run_folder(trial)))

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        self.hub_model_id = ranks.from_main(lambda: self._uploads.create_repository(token, private))

    def create_model_card(
        self,
        language: str | list[str] | None = None,
        license: str | None = None,
        tags: str | list[str] | None = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        tasks: str | list[str] | None = None,
        dataset_tags: str | list[str] | None = None,
        dataset: str | list[str] | None = None,
        dataset_args: str | list[str] | None = None,
        **usage: Any,
    ) -> None:
        """Write `README.md`: the objective, hard-label metrics, and how to load the model."""
        if self.is_world_process_zero():
            if "diagram" not in usage and self._reliability[1] is not None:
                usage["diagram"] = reliability_diagram({"latest evaluation": self._reliability[1]})
            write_model_card(
                Path(self.args.output_dir),
                self.model,
                self._record(),
                self._results,
                self.args,
                repository=self.hub_model_id or self.args.hub_model_id,
                name=model_name,
                trained=self.earlier_record is None,
                language=language,
                license=license,
                tags=tags,
                finetuned_from=finetuned_from,
                task=tasks,
                dataset_id=dataset_tags,
                dataset_name=dataset,
                dataset_config=dataset_args,
                **usage,
            )

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save and upload the model, its processor, `calibration.json`, the prior and the model card."""
        self.save_model(_internal_call=True)
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        return self._push(commit_message, blocking, token, revision, **card)

    def _push(
        self,
        message: str | None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.create_model_card(**card)
        if self.is_world_process_zero():
            return self._uploads.push_run(self.hub_model_id, message, blocking, token, revision)
        return None
