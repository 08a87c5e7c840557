"""The frame of a recipe: its folder, and the steps from measuring before training to the closing summary."""

import logging
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from transformers import EarlyStoppingCallback, TrainerCallback, set_seed

from hf_calib.calibration.record import Calibration, Record
from hf_calib.errors import InputError, hold_until_the_end
from hf_calib.io import checkpoints
from hf_calib.io.folder import RESULTS_NAME, USUAL_NAMES
from hf_calib.modeling.folding import with_fold_of
from hf_calib.modeling.memory import is_cuda
from hf_calib.run import ranks
from hf_calib.run.inference import record_folder
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.options import RecipeOptions
from hf_calib.run.out_of_scope import check_out_of_scope
from hf_calib.run.splits import Splits, arrange, warn_of_overlap
from hf_calib.run.task import Split, Task
from hf_calib.tasks import task_of_model
from hf_calib.tasks.classes.model import has_new_head
from hf_calib.trainer import machines, preflight
from hf_calib.trainer.arguments import show_messages
from hf_calib.trainer.devices import FewerCheckpoints
from hf_calib.trainer.examples import shown_examples
from hf_calib.trainer.guard import Stopped
from hf_calib.trainer.measuring import Measuring
from hf_calib.trainer.progress import library_silenced, show_progress
from hf_calib.trainer.trainer import CalibTrainer
from hf_calib.trainer.upstream import use_one_gpu
from hf_calib.trainer.uses import with_earlier_uses

logger = logging.getLogger(__name__)

_OF_A_WHOLE_MODEL = ("model", "config.json", "generation_config.json")
_ALL_USUAL_NAMES = [name for names in USUAL_NAMES.values() for name in names]


class _OnTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.action()


class Run(Measuring):
    """It holds `output_dir` until the recipe ends, and refuses at once if it would harm what is there.

    Example:
        run = Run(options, args)
        run.train_and_measure(trainer, TextClasses(), splits)
        run.finish()
    """

    def __init__(self, options: RecipeOptions, args: Any) -> None:
        ranks.check_launch(args)
        show_messages(args)
        if args.n_gpu > 1:
            launch = shlex.join(["accelerate", "launch", "--multi_gpu", f"--num_processes={args.n_gpu}"])
            logger.warning(
                f"{args.n_gpu} GPUs are visible, and this run uses one. To use them all:\n  {launch} {_own_command()}"
            )
            use_one_gpu(args)
        datasets.disable_progress_bars()
        hold_until_the_end(library_silenced(args))
        if "disable_tqdm" not in options.given and not sys.stderr.isatty():
            args.disable_tqdm = True
        set_seed(args.seed)
        super().__init__(args, options)
        self.options = options
        self.after_training: Callable[[], None] | None = None
        self._source = Path(options.model_name_or_path).resolve() if options.model_name_or_path else None
        self._is_in_place = self._source is not None and self._source.is_relative_to(self.folder.resolve())
        machines.choose_writers(args)
        with ranks.failing_together():
            checkpoint = self._open_folder() if args.should_save else None
        self.checkpoint = ranks.from_all(checkpoint)[0]

    def _open_folder(self) -> Path | None:
        """The checkpoint to resume from, if any."""
        hold_until_the_end(self.files.locked())
        folder, request = self.folder, self.args.resume_from_checkpoint
        whole, word = checkpoints.whole_checkpoints(folder), (request or "false").lower()
        if word != "false" and self.options.overwrite_output_dir:
            raise InputError("Both --resume_from_checkpoint and --overwrite_output_dir are given. Keep one of the two.")
        self._check_inputs()
        self.files.refuse_foreign(_ALL_USUAL_NAMES)
        if word not in ("false", "true", "last"):
            return checkpoints.checkpoint_to_resume(request, folder)
        if word != "false" and whole:
            return whole[-1]
        holds = {
            "a finished run": (folder / RESULTS_NAME).exists(),
            "the checkpoints of an unfinished run": bool(whole),
            "a trained model": any((folder / name).exists() for name in ("config.json", "adapter_config.json")),
        }
        content = next((what for what, is_there in holds.items() if is_there), None)
        if content and not self.options.overwrite_output_dir:
            resume = "--resume_from_checkpoint to go on with it, " if whole else ""
            raise InputError(
                f"{folder} holds {content}{', and no checkpoint to resume from' * (word != 'false')}. "
                f"Add {resume}--overwrite_output_dir to replace it, or choose another --output_dir."
            )
        if word != "false":
            logger.info(f"{folder} holds no whole checkpoint yet, so the run starts from the beginning.")
        return None

    def _check_inputs(self) -> None:
        own = {(self.folder / name).resolve() for name in self.files.files("model", "description", "result")}
        for flag, value in vars(self.options).items():
            if flag.endswith(("_file", "_prior")) and value:
                path = Path(value).expanduser().resolve()
                if path in own or (flag == "confusion_prior" and path == self.folder.resolve()):
                    raise InputError(
                        f"--{flag} is {value}, which this run would write over. Copy it, or choose another "
                        "--output_dir."
                    )

    def arrange(self, tables: Splits, keep_order: bool = False) -> Splits:
        """Hold out validation rows if need be, apply the limits, and drop the splits that the run will not use."""
        return arrange(tables, self.options, self.args, keep_order)

    def count_overlap(self, tables: Splits, column: str, what: str, least_words: int = 0) -> None:
        """Warn of measured rows whose `column` is also trained on. `what` names one, as in "a text"."""
        counts, self.repeats = warn_of_overlap(tables, column, what, least_words)
        self.figures |= counts

    def train_and_measure(self, trainer: CalibTrainer, task: Task, splits: Mapping[str, Split]) -> None:
        """Measure before, train, save, and keep each split's predictions. `finish` does the rest."""
        task.check_early(self.options)
        task.check_splits(self.options, splits)
        check_out_of_scope(task, self.options)
        task.data_flags = self.options.data_flags or None
        if self.options.show_examples and trainer.train_dataset is not None:
            ranks.from_main(partial(print, shown_examples(trainer, self.options.show_examples or 0)))
        if self.options.fold_calibration:
            preflight.check_can_fold(trainer)
        show_progress(trainer)
        with trainer.reusing_counts():
            if self.args.do_train:
                self._measure_before_training(trainer, task, splits)
                self._train(trainer)
                if self.after_training is not None:
                    self.after_training()
            else:
                self._take_earlier_record(trainer, task, splits)
            self._save(trainer, task)
            self.measure(trainer, task, splits, self.options.fold_calibration)

    def _measure_before_training(self, trainer: CalibTrainer, task: Task, splits: Mapping[str, Split]) -> None:
        shown = next((name for name in ("test", "validation") if name in splits), None)
        # A new head would only guess.
        has_a_start = not task.keeps_logits or (self.options.model_name_or_path and not has_new_head(trainer.model))
        if shown and has_a_start:
            if not self.checkpoint:
                preflight.check_training(trainer)
            self.announce(f"Measuring on the {shown} data, before training")
            self.figures |= task.measure_before_training(trainer, splits[shown])

    def _train(self, trainer: CalibTrainer) -> None:
        self.announce(f"Resuming from {self.checkpoint}" if self.checkpoint else "Training")
        # An earlier run goes only once the new one's input has passed.
        trainer.add_callback(_OnTrainBegin(self._remove_earlier_run))
        if self.options.early_stopping_patience:
            trainer.add_callback(EarlyStoppingCallback(self.options.early_stopping_patience))
        needs_each = (
            self.args.load_best_model_at_end or self.args.average_checkpoints or "save_strategy" in self.options.given
        )
        if is_cuda(self.args.device) and not needs_each:
            trainer.add_callback(FewerCheckpoints())
        try:
            self.figures |= trainer.train(self.checkpoint and str(self.checkpoint)).metrics
        except Stopped:
            launcher = "accelerate launch" if self.args.world_size > 1 else shlex.quote(sys.orig_argv[0])
            command = _own_command("overwrite_output_dir", "resume_from_checkpoint")
            logger.warning(
                f"To resume the recipe, run:\n  {launcher} {command} "
                "--overwrite_output_dir=false --resume_from_checkpoint"
            )
            raise

    def _take_earlier_record(self, trainer: CalibTrainer, task: Task, splits: Mapping[str, Split]) -> None:
        folder = None
        with suppress(InputError):
            folder = self.options.model_name_or_path and record_folder(self.options.model_name_or_path)
        stored = Record.find(folder)
        earlier = stored or trainer.record
        if not task.continues(task_of_model(ModelInfo.of(trainer.model), earlier.task)):
            # What was fitted to the model's tokens does not hold for its choices, nor the other way round.
            earlier = with_fold_of(
                trainer.model, replace(earlier, calibration=Calibration(), task={}, familiarity=None)
            )
        # What its own validation rows chose has no bearing on others.
        of_old_rows = ("checkpoint_picked_on_validation", "models_compared")
        settings = {name: value for name, value in earlier.task.items() if name not in of_old_rows}
        if stored is not None and "validation" in splits:
            recall = partial(with_earlier_uses, Path(str(folder)), splits["validation"], self.repeats)
            self.repeats, models = ranks.from_main(recall)
            settings |= {"models_compared": models} if models > 1 else {}
        trainer.update_record(**vars(replace(earlier, task=settings)))
        if self._source != self.folder.resolve():
            self._remove_earlier_run(with_checkpoints=not self._is_in_place)

    def _save(self, trainer: CalibTrainer, task: Task) -> None:
        own = {*(setting.name for setting in fields(task)), "chat", "exported"}
        settings = {name: value for name, value in trainer.record.task.items() if name not in own} | task.settings()
        is_adapter = hasattr(trainer.model, "peft_config")
        if is_adapter and trainer.model.can_generate():
            # An adapter is saved without these, and they may hold the language to write or the token to stop at.
            settings["generation"] = trainer.model.generation_config.to_diff_dict()
        elif is_adapter:
            config = vars(trainer.model.config)
            settings["config"] = {name: config[name] for name in ("problem_type", "pad_token_id") if name in config}
        trainer.update_record(task=settings)
        trainer.save_model(_internal_call=True)
        with ranks.failing_together():
            # Side by side, an adapter and an earlier run's whole model would be loaded as one.
            if self.args.should_save and is_adapter and not self._is_in_place:
                self.files.remove(name for name in self.files.files("model") if name.startswith(_OF_A_WHOLE_MODEL))
            if self.args.do_train:
                trainer.save_state()

    def _remove_earlier_run(self, with_checkpoints: bool = True) -> None:
        """Its weights stay until new ones replace them. Whatever is not on its list is the user's."""
        with ranks.failing_together():
            if self.args.should_save:
                self.files.remove(self.files.files("description", "result"))
                inputs = {
                    Path(value).resolve()
                    for flag, value in vars(self.options).items()
                    if flag.endswith("_or_path") and value
                }
                replaces = with_checkpoints and self.options.overwrite_output_dir
                for checkpoint in checkpoints.all_checkpoints(self.folder) if replaces else ():
                    if checkpoint.resolve() not in inputs:
                        checkpoints.remove(checkpoint)

    def finish(self, **card: Any) -> None:
        """`card` takes the arguments of the stock `create_model_card`, and an `example_input`."""
        super().finish(
            **card | {"dataset_tags": self.options.dataset_name, "dataset_args": self.options.dataset_config_name}
        )


def _own_command(*without_flags: str) -> str:
    """What followed `python` on this command line. A token is not repeated, since the line may end up in a log."""
    words, skips_value = [], False
    dropped = tuple(f"__{flag}" for flag in (*without_flags, "hub_token"))
    for word in sys.orig_argv[1:]:
        is_dropped = word == "-u" or word.replace("-", "_").startswith(dropped)
        if not is_dropped and not (skips_value and not word.startswith("-")):
            words.append(word)
        skips_value = is_dropped and word.startswith("--") and "=" not in word
    return shlex.join(words)
