"""The frame of a recipe: it holds the run's folder, and goes from measuring before training to the closing summary."""

import logging
import math
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import datasets
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState, set_seed

from hf_calib.calibration.evidence import Repeats
from hf_calib.calibration.record import RECORD_FILES, Calibration, Record
from hf_calib.calibration.results import TRAINING_ROWS_UNKNOWN
from hf_calib.errors import InputError
from hf_calib.io.folder import (
    EXAMPLES_NAME,
    RESULTS_NAME,
    UNFINISHED_NAME,
    USUAL_NAMES,
    Role,
    all_checkpoints,
    checkpoint_to_resume,
    remove,
    whole_checkpoints,
)
from hf_calib.metrics.duplicates import Fingerprint
from hf_calib.modeling import ranks
from hf_calib.modeling.folding import with_fold_of
from hf_calib.modeling.memory import is_cuda
from hf_calib.recipe.examples import pictured_examples, shown_examples
from hf_calib.recipe.heads import prepared_head
from hf_calib.recipe.progress import library_silenced, show_progress
from hf_calib.reporting.page import Section
from hf_calib.runs.run import Run, local_folder
from hf_calib.tasks.continuations import Continuations
from hf_calib.tasks.from_scratch import translator_settings
from hf_calib.tasks.image_models import vit_settings
from hf_calib.tasks.models import has_new_head
from hf_calib.tasks.options import ImageOptions, RecipeOptions, ScratchOptions, TranslationOptions
from hf_calib.tasks.overlap import InputColumn, training_fingerprints
from hf_calib.tasks.registry import ModelInfo, task_of_model
from hf_calib.tasks.runner import Data, Encoded
from hf_calib.tasks.splits import Splits, arrange, group_keys, say_what_can_be_promised
from hf_calib.tasks.task import Task
from hf_calib.trainer.arguments import CalibArguments, show_messages
from hf_calib.trainer.devices import FewerCheckpoints, choose_writers, use_one_gpu
from hf_calib.trainer.guard import Stopped
from hf_calib.trainer.measuring import ReportDraft, measure_before_training
from hf_calib.trainer.preflight import check_can_fold
from hf_calib.trainer.screening import with_earlier_uses
from hf_calib.trainer.trainer import CalibTrainer
from hf_calib.types import Json

logger = logging.getLogger(__name__)

_OF_A_WHOLE_MODEL = ("model", "config.json", "generation_config.json")
_ALL_USUAL_NAMES = [name for names in USUAL_NAMES.values() for name in names]
_FEWEST_STEPS, _MOST_EPOCHS, _FEWEST_TO_STEER = 80, 10, 600
_EPOCH_ENDS = 20


class _OnTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.action()


class _FewerEpochEnds(TrainerCallback):
    """A run of many epochs is evaluated and saved after about twenty of them, and at its end."""

    def on_epoch_end(
        self, args: CalibArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        is_between = round(state.epoch) % max(1, state.num_train_epochs // _EPOCH_ENDS)
        if is_between and state.global_step < state.max_steps and not control.should_training_stop:
            control.should_evaluate = control.should_save = False


class Recipe:
    """As a context, it holds `output_dir`. It refuses at once if it would harm what is there.

    Attributes:
        figures: They go into `all_results.json`.
        sections: They are added to the page.

    Example:
        with Recipe(options, args) as recipe:
            data = recipe.arrange(Translation.load_dataset(options))
            ...
            recipe.train(trainer, task, encoded)
            recipe.save_report()
    """

    trainer: CalibTrainer  # These two are there from `train` on.
    draft: ReportDraft

    def __init__(self, options: RecipeOptions, args: CalibArguments) -> None:
        self.options, self.args, self.run = options, args, Run(args.output_dir)
        self.figures: Json = {}
        self.sections: list[Section] = []
        self._repeats: Repeats | None = None
        self._training: list[Fingerprint] | None = None
        self._sample_name: str | None = None
        self._picture = b""
        self._source = Path(options.model_name_or_path).resolve() if options.model_name_or_path else None
        self._is_in_place = self._source is not None and self._source.is_relative_to(self.run.path.resolve())
        self._held, self._reading = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        """From here on, `args.resume_from_checkpoint` is a whole checkpoint's folder, or None."""
        args = self.args
        ranks.check_launch(args)
        show_messages(args)
        if args.n_gpu > 1:
            launch = shlex.join(["accelerate", "launch", "--multi_gpu", f"--num_processes={args.n_gpu}"])
            logger.warning(
                f"{args.n_gpu} GPUs are visible, and this run uses one. To use them all:\n  {launch} {_own_command()}"
            )
            use_one_gpu(args)
        datasets.disable_progress_bars()
        if "disable_tqdm" not in self.options.given and not sys.stderr.isatty():
            args.disable_tqdm = True
        set_seed(args.seed)
        choose_writers(args)
        with ExitStack() as held:
            held.enter_context(library_silenced(args))
            checkpoint = None
            with ranks.failing_together():
                if args.should_save:
                    held.enter_context(self.run.locked())
                    checkpoint = self._open_folder()
                    # Its record is read long after its weights.
                    if not args.do_train and self._source is not None and self._source.is_dir():
                        self._reading.enter_context(Run(self._source).unchanged())
            checkpoint = ranks.all_gather_object(checkpoint)[0]
            args.resume_from_checkpoint = str(checkpoint) if checkpoint else None
            self._held = held.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def _open_folder(self) -> Path | None:
        """The checkpoint to resume from, if any."""
        folder, request = self.run.path, self.args.resume_from_checkpoint
        whole, word = whole_checkpoints(folder), (request or "false").lower()
        if word != "false" and self.options.overwrite_output_dir:
            raise InputError("Both --resume_from_checkpoint and --overwrite_output_dir are given. Keep one of the two.")
        self._check_inputs()
        self.run.files.refuse_foreign([*_ALL_USUAL_NAMES, *[EXAMPLES_NAME] * bool(self.options.show_examples)])
        if word not in ("false", "true", "last"):
            return checkpoint_to_resume(request, folder)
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
            lack = "" if word == "false" else ", and no checkpoint to resume from"
            raise InputError(
                f"{folder} holds {content}{lack}. "
                f"Add {resume}--overwrite_output_dir to replace it, or choose another --output_dir."
            )
        if word != "false":
            logger.info(f"{folder} holds no whole checkpoint yet, so the run starts from the beginning.")
        return None

    def _check_inputs(self) -> None:
        own = {(self.run.path / name).resolve() for name in self.run.files.files("model", "description", "result")}
        for flag, value in vars(self.options).items():
            if flag.endswith(("_file", "_prior")) and value:
                path = Path(value).expanduser().resolve()
                if path in own or (flag == "confusion_prior" and path == self.run.path.resolve()):
                    raise InputError(
                        f"--{flag} is {value}, which this run would write over. Copy it, or choose another "
                        "--output_dir."
                    )

    def arrange(self, data: Data) -> Data:
        """Hold out validation rows if need be, apply the limits, drop unused splits, and find the rows that recur."""
        inputs = (
            InputColumn(data) if all(data.input_column in rows.column_names for rows in data.tables.values()) else None
        )
        tables = arrange(
            data.tables, inputs.alike if inputs else None, self.options, self.args, keep_order=data.is_running_text
        )
        if inputs is not None:
            self._find_repeats(data, tables, inputs)
        self._sample_name = data.sample_name
        return replace(data, tables=tables)

    def _find_repeats(self, data: Data, tables: Splits, inputs: InputColumn) -> None:
        """The model may have been trained on rows here, and on those of the run that it comes from."""
        options, training = self.options, training_fingerprints(self._source)
        train = tables.get("train", data.tables.get("train") if options.train_file else None)
        if train is not None:
            training = [*(training or ()), *inputs.fingerprints(train)]
        repeats = inputs.repeats(tables, training)
        for name in repeats if training else ():
            self.figures[f"{name}_rows_also_in_train"] = int(repeats[name].is_trained_on.sum())
        if data.is_running_text:  # It is measured in blocks, which are not these rows.
            return
        self._training, self._repeats = training, repeats.get("validation")
        if self._repeats is not None and (self.args.do_train or options.max_error):
            evidence = self._repeats.evidence(group_keys(tables["validation"], options.group_column, "validation"))
            say_what_can_be_promised(len(evidence.independent()), options, "validation" not in data.tables)

    def suggest(self, **settings: object) -> None:
        """Set training arguments and options that follow from the model or the data, unless the user gave them."""
        for name, value in settings.items():
            if name not in self.options.given:
                setattr(self.options if hasattr(self.options, name) else self.args, name, value)

    def suit_new_model(self, data: Data) -> None:
        """For a translator or a ViT `--from_scratch`: suggest the training that suits the size of the data."""
        options, args = self.options, self.args
        if isinstance(options, ImageOptions) and options.is_full_recipe:
            self.suggest(**vit_settings(len(data.tables["train"])))
        if isinstance(options, TranslationOptions) and options.is_full_recipe:
            self.suggest(**translator_settings(data.tables["train"], options, args))

    def suit_small_data(self, encoded: Encoded) -> None:
        """Suggest enough steps for a few tokenised rows, and no steering, which costs a promise its rows."""
        args = self.args
        if not args.do_train or not self.options.conventions.suits_small_data:
            return
        if "max_steps" not in self.options.given:
            size, batch = len(encoded.train), args.train_batch_size
            if args.max_tokens_per_batch:
                size, batch = sum(map(len, encoded.train["input_ids"])), args.max_tokens_per_batch
            needed = math.ceil(_FEWEST_STEPS * batch * args.gradient_accumulation_steps * args.world_size / size)
            self.suggest(num_train_epochs=max(args.num_train_epochs, min(_MOST_EPOCHS, needed)))
        distinct = len(encoded.validation or ())
        if self._repeats is not None and self.options.conventions.keeps_near_duplicates_together:
            distinct = min(distinct, 2 * len({*self._repeats.inputs.tolist()}))  # Where most rows are copies.
        if args.smoothing_schedule == "auto" and distinct < _FEWEST_TO_STEER:
            self.suggest(smoothing_schedule="constant")

    def train(self, trainer: CalibTrainer, task: Task, encoded: Encoded) -> None:
        """Measure the model as it comes, train it unless `do_train` is off, save it, and predict each split."""
        options, splits = self.options, encoded.splits
        task = replace(task.adapted_to(trainer.runner, splits), data_flags=options.data_flags or None)
        self.trainer = trainer
        self.draft = ReportDraft(task, splits, options, self.figures, self.sections, self._repeats, self._training)
        self.draft.check()
        if options.show_examples and trainer.train_dataset is not None:
            ranks.from_main(partial(print, shown_examples(trainer, options.show_examples)))
            if isinstance(options, ImageOptions) and self.args.process_index == 0:
                self._picture = pictured_examples(trainer, options.show_examples)
                print(f"A picture of a batch goes to {self.run.path / EXAMPLES_NAME} when training begins.")
        if options.fold_calibration:
            check_can_fold(trainer.runner.setup)
        with trainer.reusing_counts(), prepared_head(options, trainer, self.draft) as after_training:
            show_progress(trainer)
            if self.args.do_train:
                self._measure_before_training()
                self._train(trainer)
                if after_training is not None:
                    after_training()
            else:
                self._take_earlier_record()
            with ranks.failing_together():
                # Side by side, an adapter and an earlier run's whole model would be loaded as one.
                if self.args.should_save and hasattr(trainer.model, "peft_config") and not self._is_in_place:
                    files = self.run.files
                    files.remove(name for name in files.files("model") if name.startswith(_OF_A_WHOLE_MODEL))
            trainer.measure_report(self.draft, options.fold_calibration)
        self._save_picture()  # Saving the model has removed all earlier results.

    def _save_picture(self) -> None:
        if self._picture:
            with self.run.files.saving("result", EXAMPLES_NAME) as staging:
                (staging / EXAMPLES_NAME).write_bytes(self._picture)

    def _measure_before_training(self) -> None:
        trainer, task, shown = self.trainer, self.draft.task, self.draft.reported_split
        only_guesses = task.outputs.keeps_logits and (
            not self.options.model_name_or_path or has_new_head(trainer.model)
        )
        if shown and not only_guesses:
            if not self.args.resume_from_checkpoint:
                trainer.check_training()
            logger.info(f"Measuring on the {shown} data, before training.")
            self.figures |= measure_before_training(trainer.runner, task, self.draft.splits[shown])

    def _train(self, trainer: CalibTrainer) -> None:
        checkpoint = self.args.resume_from_checkpoint
        logger.info(f"Resuming from {checkpoint}." if checkpoint else "Training.")
        # An earlier run goes only once the new one's input has passed.
        trainer.add_callback(_OnTrainBegin(self._remove_earlier_run))
        trainer.add_callback(_OnTrainBegin(self._save_picture))
        if self.options.early_stopping_patience:
            trainer.add_callback(EarlyStoppingCallback(self.options.early_stopping_patience))
        needs_each = (
            self.args.load_best_model_at_end or self.args.average_checkpoints or "save_strategy" in self.options.given
        )
        if not needs_each and "eval_strategy" not in self.options.given:
            trainer.add_callback(_FewerEpochEnds())
        if is_cuda(self.args.device) and not needs_each:
            trainer.add_callback(FewerCheckpoints())
        try:
            self.figures |= trainer.train(checkpoint).metrics
        except Stopped:
            launcher = "accelerate launch" if self.args.world_size > 1 else shlex.quote(sys.orig_argv[0])
            command = _own_command("overwrite_output_dir", "resume_from_checkpoint")
            logger.warning(
                f"To resume the recipe, run:\n  {launcher} {command} "
                "--overwrite_output_dir=false --resume_from_checkpoint"
            )
            raise

    def _take_earlier_record(self) -> None:
        """Give the trainer the record of the model that is measured, if it has one."""
        trainer, draft, folder = self.trainer, self.draft, None
        if name := self.options.model_name_or_path:
            with suppress(InputError):
                folder = local_folder(name, RECORD_FILES)
        stored = Record.find(folder)
        earlier = stored or trainer.record
        if _scoring(draft.task) != _scoring(task_of_model(ModelInfo.of(trainer.model), earlier.task)):
            blank = replace(earlier, calibration=Calibration(), task={}, familiarity=None)
            earlier = with_fold_of(trainer.model, blank)
        if earlier.objective and draft.training is None and self._repeats is not None:
            self.figures[TRAINING_ROWS_UNKNOWN] = True
            logger.warning(
                f"{name} keeps no trace of its training rows, and a promise is false if any of them are among these. "
                "To have them left out, calibrate its run, or give them as --train_file."
            )
        # What its own validation rows chose has no bearing on others.
        of_old_rows = ("checkpoint_picked_on_validation", "models_compared")
        settings = {name: value for name, value in earlier.task.items() if name not in of_old_rows}
        if folder is not None and stored is not None and "validation" in draft.splits:
            recall = partial(with_earlier_uses, folder, draft.splits["validation"], draft.repeats)
            draft.repeats, models = ranks.from_main(recall)
            if models > 1:
                settings["models_compared"] = models
        with ranks.failing_together():
            self._reading.close()
        trainer.update_record(**vars(replace(earlier, task=settings)))
        if self._source != self.run.path.resolve():
            self._remove_earlier_run(with_checkpoints=not self._is_in_place)

    def _remove_earlier_run(self, with_checkpoints: bool = True) -> None:
        """Remove an earlier run's results. Its weights stay until new ones replace them, and the user's files stay."""
        with ranks.failing_together():
            if self.args.should_save:
                self.run.files.remove({*self.run.files.files("description", "result")} - {UNFINISHED_NAME})
                inputs = {
                    Path(value).resolve()
                    for flag, value in vars(self.options).items()
                    if flag.endswith("_or_path") and value
                }
                replaces = with_checkpoints and self.options.overwrite_output_dir
                for checkpoint in all_checkpoints(self.run.path) if replaces else ():
                    if checkpoint.resolve() not in inputs:
                        remove(checkpoint)

    def write(self, role: Role, name: str, text: str) -> None:
        """A file of the recipe's own. Results stay local, and a "description" is pushed with the model."""
        with ranks.failing_together():
            if self.args.process_index == 0:
                self.run.files.write(role, name, text)

    def save_report(self, **card: Any) -> Json:
        """Fit the promises, write the results, the page and the card, print the summary, and push if asked to.

        Args:
            card: Arguments of the stock `create_model_card`, beside those that the task gives.

        Returns:
            What `all_results.json` holds.
        """
        facts = {
            "dataset": self._sample_name,
            "dataset_tags": self.options.dataset_name,
            "dataset_args": self.options.dataset_config_name,
            "has_own_vocabulary": isinstance(self.options, ScratchOptions) and self.options.from_scratch,
        }
        return self.trainer.finish_report(self.draft, **self.draft.task.card_facts() | facts | card)


def _scoring(task: Task) -> object:
    """What was fitted to a model's tokens does not hold for its choices, nor the other way round."""
    return task.scoring if isinstance(task, Continuations) else task.outputs.kind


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
