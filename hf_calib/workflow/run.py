"""The frame of a recipe: its folder, training, saving and the closing summary."""

import json
import logging
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import datasets
from transformers import set_seed

from hf_calib.errors import InputError, StorageError
from hf_calib.reporting.card import METRIC_NAMES
from hf_calib.reporting.tables import text_table
from hf_calib.training import checkpoints, ranks
from hf_calib.training.preparation import show_messages
from hf_calib.workflow.options import RecipeOptions

logger = logging.getLogger(__name__)

RESULTS_NAME = "all_results.json"
PREFIXES = {"validation": "eval", "test": "test"}
# What an earlier run may have left that the new one might not replace. Anything else in the folder is the user's.
_LEFTOVERS = (
    *(RESULTS_NAME, "checkpoint-*", "*_predictions.parquet", "*_translations.txt", "trainer_state.json"),
    *(
        "adapter_config.json",
        "adapter_model.safetensors",
        "config.json",
        "generation_config.json",
        "model*.safetensors*",
    ),
)
_SUMMARY = ("perplexity", "nll", "accuracy", "confidence", "ece", "bleu", "chrf")

Main = Callable[[Sequence[str] | None], None]


def recipe(main: Main) -> Main:
    """Let a fault that the user can mend end the program with its message alone."""

    @wraps(main)
    def without_traceback(argv: Sequence[str] | None) -> None:
        try:
            main(argv)
        except (InputError, StorageError) as error:
            sys.exit(f"Error: {error}")

    return without_traceback


class Run:
    def __init__(self, options: RecipeOptions, args: Any) -> None:
        ranks.check_launch(args)
        show_messages(args)
        datasets.disable_progress_bars()
        set_seed(args.seed)
        self.options, self.args, self.folder = options, args, Path(args.output_dir)
        self.results: dict[str, Any] = {}
        self._checkpoint = ranks.from_main(self._check_folder)

    def _check_folder(self) -> Path | None:
        """The checkpoint to resume from, if any."""
        folder, request = self.folder, self.args.resume_from_checkpoint
        whole = checkpoints.whole_checkpoints(folder)
        word = (request or "false").lower()
        if word != "false" and self.options.overwrite_output_dir:
            raise InputError("Both --resume_from_checkpoint and --overwrite_output_dir are given. Keep one of the two.")
        if word not in ("false", "true", "last"):
            return checkpoints.checkpoint_to_resume(request, str(folder))
        if word != "false" and whole:
            return whole[-1]
        holds = {
            "a finished run": (folder / RESULTS_NAME).exists(),
            "the checkpoints of an unfinished run": bool(whole),
            "a model": word == "false"
            and any((folder / name).exists() for name in ("config.json", "adapter_config.json")),
        }
        found = next((what for what, is_there in holds.items() if is_there), None)
        if found and not self.options.overwrite_output_dir:
            resume = "--resume_from_checkpoint to go on with it, " if whole else ""
            raise InputError(
                f"{folder} holds {found}. Add {resume}--overwrite_output_dir to replace it, or choose another --output_dir."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create the output_dir {folder}: {error.strerror}. Choose another.") from None
        if word != "false":
            logger.info(f"{folder} holds no whole checkpoint yet, so the run starts from the beginning.")
        return None

    def announce(self, step: str) -> None:
        logger.info(f"{step}.")

    def train(self, trainer: Any) -> None:
        """Train, unless told not to, and save. An earlier run goes only now, when the new one's input has passed."""
        with ranks.failing_together():
            if self.args.should_save and self.options.overwrite_output_dir:
                self._remove_leftovers()
        if self.args.do_train:
            self.announce(f"Resuming from {self._checkpoint}" if self._checkpoint else "Training")
            self.results |= trainer.train(self._checkpoint and str(self._checkpoint)).metrics
        trainer.save_model(_internal_call=True)
        if self.args.do_train:
            with self.writing("the training log"):
                trainer.save_state()

    def _remove_leftovers(self) -> None:
        for path in [path for pattern in _LEFTOVERS for path in self.folder.glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        with ranks.failing_together(), checkpoints.staged(self.folder / checkpoints.STAGING_NAME, what, self.folder):
            yield

    def finish(self, trainer: Any, before: Mapping[str, Any], **card: Any) -> None:
        """Write the results and the model card, print the summary, and push if asked to."""
        card |= {"dataset_tags": self.options.dataset_name, "dataset_args": self.options.dataset_config_name}
        self.results |= before
        with self.writing("the results"):
            if trainer.is_world_process_zero():
                trainer.create_model_card(**card)
                (self.folder / RESULTS_NAME).write_text(json.dumps(self.results, indent=2) + "\n", encoding="utf-8")
                print(self._summary())
        if self.args.push_to_hub:
            commit = trainer.push_to_hub(**card)
            if commit is not None:
                print(f"Pushed to {commit.repo_url}")

    def _summary(self) -> str:
        lines, results = [], self.results
        measured = [split for split, prefix in PREFIXES.items() if f"{prefix}_nll" in results]
        columns = {split: PREFIXES[split] for split in measured}
        if "before_nll" in results:
            last = measured[-1]
            columns = {f"{last}, before": "before", f"{last}, after": columns.pop(last)} | {
                f"{split}, after": prefix for split, prefix in columns.items()
            }
        rows = [
            [METRIC_NAMES[name], *(_figure(results.get(f"{prefix}_{name}"), name) for prefix in columns.values())]
            for name in _SUMMARY
            if any(f"{prefix}_{name}" in results for prefix in columns.values())
        ]
        if rows:
            lines += ["", text_table([["", *columns], *rows])]
        signatures = {name.split("_")[1]: value for name, value in results.items() if name.endswith("_signature")}
        lines += [f"{METRIC_NAMES[name]} signature: {value}" for name, value in signatures.items()]
        outputs = [
            path.name
            for pattern in ("*_translations.txt", "*_predictions.parquet")
            for path in sorted(self.folder.glob(pattern))
        ]
        lines += [
            "",
            f"Saved in {self.folder}: the model, its card (README.md), calibration.json, {', '.join([RESULTS_NAME, *outputs])}",
        ]
        return "\n".join(lines)


def _figure(value: float | None, name: str) -> str:
    return "-" if value is None else f"{value:,.2f}" if name in ("perplexity", "bleu", "chrf") else f"{value:.4f}"
