"""The frame of a recipe: its folder, training, saving and the closing summary."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
from transformers import TrainerCallback, set_seed

from hf_calib.data.prediction_files import read_predictions
from hf_calib.data.run_predictions import write_run_predictions
from hf_calib.errors import InputError
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.thresholds import ThresholdRule
from hf_calib.reporting.analysis import Analysis, analyse
from hf_calib.reporting.findings import findings
from hf_calib.reporting.names import METRIC_NAMES, figure
from hf_calib.reporting.page import Section, diagram_of, report_page
from hf_calib.reporting.record import RECORD_NAME, Record
from hf_calib.reporting.tables import text_table
from hf_calib.training import checkpoints, ranks
from hf_calib.training.preparation import show_messages
from hf_calib.workflow.options import RecipeOptions

logger = logging.getLogger(__name__)

RESULTS_NAME = "all_results.json"
PREFIXES = {"validation": "eval", "test": "test"}
# What an earlier run may have left. Its weights stay until new ones replace them, and anything else is the user's.
_LEFTOVERS = (
    *(RESULTS_NAME, "checkpoint-*", "*_predictions.parquet", "*_translations.txt"),
    *("trainer_state.json", "report.html", "reliability.png", "robustness.json"),
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_MODEL_FILES = ("config.json", "generation_config.json", "model*.safetensors*")


class _OnTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.action()


class Run:
    def __init__(self, options: RecipeOptions, args: Any) -> None:
        ranks.check_launch(args)
        show_messages(args)
        datasets.disable_progress_bars()
        set_seed(args.seed)
        self.options, self.args, self.folder = options, args, Path(args.output_dir)
        self.results: dict[str, Any] = {}
        self.sections: list[Section] = []
        self._kept: dict[str, Path] = {}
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
                f"{folder} holds {found}. "
                f"Add {resume}--overwrite_output_dir to replace it, or choose another --output_dir."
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
        """Train, save, and fit a temperature. An earlier run goes only once the new one's input has passed."""
        source = Path(self.options.model_name_or_path).resolve() if self.options.model_name_or_path else None
        is_in_place = source is not None and source.is_relative_to(self.folder.resolve())
        if self.args.do_train:
            self.announce(f"Resuming from {self._checkpoint}" if self._checkpoint else "Training")
            trainer.add_callback(_OnTrainBegin(lambda: self._remove(_LEFTOVERS, spare=source)))
            self.results |= trainer.train(self._checkpoint and str(self._checkpoint)).metrics
        else:
            trainer.earlier_record = Record.load(source) if source and (source / RECORD_NAME).exists() else Record({})
            self._remove(() if is_in_place else _LEFTOVERS)
        trainer.save_model(_internal_call=True)
        # Side by side, an adapter and a whole model would be loaded as one.
        self._remove(
            _ADAPTER_FILES if not hasattr(trainer.model, "peft_config") else () if is_in_place else _MODEL_FILES
        )
        if self.args.do_train:
            with self.writing("the training log"):
                trainer.save_state()
        if self.args.do_eval and trainer.eval_dataset is not None:
            self.announce("Fitting a temperature on the validation data")
            trainer.fit_temperature()

    def _remove(self, patterns: Sequence[str], spare: Path | None = None) -> None:
        with ranks.failing_together():
            for pattern in patterns if self.args.should_save and self.options.overwrite_output_dir else ():
                for path in [path for path in self.folder.glob(pattern) if path.resolve() != spare]:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    @contextmanager
    def writing(self, what: str) -> Iterator[bool]:
        """Yields whether this is the rank that writes."""
        with ranks.failing_together(), checkpoints.staged(self.folder / checkpoints.STAGING_NAME, what, self.folder):
            yield self.args.process_index == 0

    def keep(self, split: str, predictions: Predictions) -> None:
        self._kept[split] = self.folder / f"{split}_predictions.parquet"
        with self.writing("the predictions") as is_writer:
            if is_writer:
                write_run_predictions(self._kept[split], predictions)

    @property
    def reported_split(self) -> tuple[str, str]:
        """The test split or, failing that, the validation split, with its prefix. Empty where neither was measured."""
        return next(((split, prefix) for split, prefix in reversed(PREFIXES.items()) if split in self._kept), ("", ""))

    def analysis(self, rule: ThresholdRule | None = None) -> Analysis | None:
        """Read back from the files, so that it is what `hf-calib report` would say of this run."""

        def analysed() -> Analysis | None:
            found = {split: read_predictions(path) for split, path in self._kept.items()}
            reported, validation = found.get(self.reported_split[0]), found.get("validation")
            # Without test data a threshold is still wanted, and the analysis says that it flatters itself.
            return (
                analyse(reported, validation if "test" in found or reported.is_binary else None, rule=rule)
                if reported
                else None
            )

        return ranks.from_main(analysed)

    def finish(self, trainer: Any, before: Mapping[str, Any], analysis: Analysis | None = None, **card: Any) -> None:
        """Write the report, the model card and the results, print the summary, and push if asked to."""
        card |= {"dataset_tags": self.options.dataset_name, "dataset_args": self.options.dataset_config_name}
        self.results |= before
        analysis = analysis or self.analysis()
        if trainer.temperature is not None:
            self.results["temperature"] = trainer.temperature
        with self.writing("the results") as is_writer:
            if is_writer:
                if analysis is not None:
                    title = f"{self.folder.absolute().name}, on the {self.reported_split[0]} data"
                    page = report_page(title, analysis, trainer.state.log_history, self.sections)
                    (self.folder / "report.html").write_text(page, encoding="utf-8")
                    card["diagram"] = diagram_of(analysis)
                trainer.create_model_card(**card)
                (self.folder / RESULTS_NAME).write_text(json.dumps(self.results, indent=2) + "\n", encoding="utf-8")
                print(self._summary(findings(analysis)[:1] if analysis else []))
        if self.args.push_to_hub:
            commit = trainer.push_to_hub(**card)
            if commit is not None:
                print(f"Pushed to {commit.repo_url}")

    def _summary(self, remarks: list[str]) -> str:
        results, lines = self.results, []
        split, prefix = self.reported_split
        titles = {
            "before": "before training",
            prefix: "after training" if self.args.do_train else "measured",
            "test_calibrated": "with its temperature",
            "teacher": "teacher",
        }
        columns = {key: title for key, title in titles.items() if f"{key}_nll" in results}
        rows = [
            [
                METRIC_NAMES[name],
                *(figure(results[f"{key}_{name}"], name) if f"{key}_{name}" in results else "-" for key in columns),
            ]
            for name in self.options.summary_metrics
            if f"{prefix}_{name}" in results
        ]
        if rows:
            lines += ["", text_table([[f"On the {split} data", *columns.values()], *rows]), ""]
        lines += [
            f"{METRIC_NAMES[name]} signature: {results[key]}"
            for name in ("bleu", "chrf")
            if (key := f"{prefix}_{name}_signature") in results
        ]
        outputs = [
            path.name
            for pattern in ("report.html", RESULTS_NAME, f"{split}_translations.txt", f"{split}_predictions.parquet")
            for path in self.folder.glob(pattern)
        ]
        return "\n".join(
            [*lines, *remarks, "", f"Saved in {self.folder}: the model and its card, {', '.join(outputs)}"]
        )
