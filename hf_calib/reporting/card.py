"""The model card. It is made from the record and the results alone, so it can be written again without the model."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any, NamedTuple

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_calib.calibration.record import Record
from hf_calib.calibration.results import Results
from hf_calib.metrics.names import metric_title
from hf_calib.reporting.tables import as_text
from hf_calib.types import Examples, Json, Settings

if TYPE_CHECKING:
    from transformers import TrainingArguments

DIAGRAM_NAME = "reliability.png"
_SPLIT_NAMES = {
    "eval": "validation",
    "test_repaired": "test, with the repair",
    "test_unrepaired": "test, before the repair",
}


_LEFT_OUT = (
    "before",
    "train",
    "reserved",
    "generated",
    "teacher",
    "corruption",
    "teacher_corruption",
    "test_calibrated",
)


_LIMITS = {
    "untied": "The repair gave the output layer weights of its own. A runtime that ties them to the embeddings again, "
    "as some do for this family, drops the repair.",
    "soft_cap": "The repair changed the soft cap on the logits in `config.json`. A runtime that does not read it from "
    "there, such as llama.cpp for Gemma 3n, gives other probabilities.",
}
_OWN_VOCABULARY = (
    "Its vocabulary was learned from the training data, so `tokenizer.json` reveals words and names that occur in two "
    "or more of its rows. It has no token that occurs in one row alone, and none with four digits in a row."
)
_NO_METRICS = ("_runtime", "_per_second", "_time", "_rows_also_in_train")


def hub_id(name: str | None) -> str | None:
    """`name` if it is a repository on the Hub. A local path must not reach the card."""
    is_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(name).exists()
    return name if is_id else None


def _listed(value: str | Iterable[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _by_split(results: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Each split's metrics, without timings."""
    prefixes = [key.rpartition("_")[0] for key in results if key.endswith(("_loss", "_nll"))]
    splits: dict[str, dict[str, float]] = {}
    for key, value in results.items():
        prefix = max((prefix for prefix in prefixes if key.startswith(f"{prefix}_")), key=len, default=None)
        is_figure = isinstance(value, int | float) and math.isfinite(value)
        if (
            prefix
            and prefix not in _LEFT_OUT
            and is_figure
            and not key.endswith(_NO_METRICS)
            and "_baseline_" not in key
        ):
            splits.setdefault(_SPLIT_NAMES.get(prefix, prefix), {})[key.removeprefix(f"{prefix}_")] = value
    return splits


@dataclass
class CardFacts:
    """What a card says beside the record. The first fields are the arguments of the stock `create_model_card`."""

    language: str | list[str] | None = None
    license: str | None = None
    tags: str | list[str] | None = None
    model_name: str | None = None
    finetuned_from: str | None = None
    tasks: str | list[str] | None = None
    dataset_tags: str | list[str] | None = None
    dataset: Examples = None
    dataset_args: str | list[str] | None = None
    example_input: str | None = None
    has_own_vocabulary: bool = False

    def public(self) -> Json:
        """As the record keeps them. None of it is a local path."""
        facts = vars(self) | {
            "finetuned_from": hub_id(self.finetuned_from),
            "dataset_tags": [name for name in _listed(self.dataset_tags) if hub_id(name)],
            "dataset": [Path(name).name if Path(name).is_absolute() else name for name in _listed(self.dataset)],
        }
        return {name: value for name, value in facts.items() if value}


class Use(NamedTuple):
    """What the task adds: its name on the Hub, a template of the code that runs the model, and paragraphs."""

    hub_task: str
    code: str
    can_fold: bool
    notes: list[str]
    accepting: str = ""


def training_settings(args: TrainingArguments) -> dict[str, str]:
    """The rows of the card's table that the record's objective lacks."""
    settings = {"learning rate": f"{args.learning_rate} ({args.lr_scheduler_type.value})"}
    if args.max_tokens_per_batch:
        settings["tokens in a batch, on each device"] = f"at most {args.max_tokens_per_batch}"
    else:
        settings["rows in a batch, on each device"] = str(args.per_device_train_batch_size)
    settings["devices × accumulation steps"] = f"{args.world_size} × {args.gradient_accumulation_steps}"
    length = {"steps": str(args.max_steps)} if args.max_steps > 0 else {"epochs": f"{args.num_train_epochs:g}"}
    return settings | length | {"seed": str(args.seed)}


def _literal(value: str) -> str:
    """A backtick is spelled out, so that it cannot close the block of code."""
    return repr(value).replace("`", r"\x60")


def _dataset_name(facts: Settings) -> str:
    return ", ".join(facts.get("dataset") or facts.get("dataset_tags", []))


def _metadata(facts: Settings, name: str, hub_task: str, splits: Mapping[str, Any], is_smoothed: bool) -> str:
    measured = [
        EvalResult(
            task_type=_listed(facts.get("tasks", hub_task))[0],
            dataset_type=facts.get("dataset_tags", ["custom"])[0],
            dataset_name=_dataset_name(facts) or "unnamed data",
            dataset_config=next(iter(_listed(facts.get("dataset_args"))), None),
            dataset_split=split,
            metric_type=metric,
            metric_name=metric_title(metric),
            metric_value=value,
        )
        for split, metrics in splits.items()
        if not split.startswith("test, ")  # Those are of other probabilities than the weights give.
        for metric, value in metrics.items()
        if metric not in ("loss", "tokens")
    ]
    own_tags = ["hf_calib", *(["label-smoothing"] if is_smoothed else []), "generated_from_trainer"]
    return ModelCardData(
        library_name=facts.get("library", "transformers"),
        pipeline_tag=None if hub_task == "other" else hub_task,
        base_model=facts.get("finetuned_from"),
        language=_listed(facts.get("language")) or None,
        license=facts.get("license"),
        datasets=facts.get("dataset_tags"),
        tags=_listed(facts.get("tags")) + _listed(facts.get("model_tags")) + own_tags,
        model_name=name if measured else None,
        eval_results=measured or None,
    ).to_yaml()


def card_text(results: Results, use: Use, has_diagram: bool, repository: str | None) -> str:
    record, calibration = results.record or Record(), results.calibration
    facts, splits = record.task.get("card", {}), _by_split(results.figures)
    repository = repository or facts.get("repository")
    name = facts.get("model_name") or (repository or results.path.absolute().name).split("/")[-1]
    if calibration.remaining_repair.method == "none":
        splits.pop(_SPLIT_NAMES["test_repaired"], None)
    is_smoothed = bool(record.smoothing) or record.objective.get("smoothing_schedule") == "auto"
    code = Template(use.code).substitute(
        location=_literal(repository or "."),
        example=_literal(facts.get("example_input", "A dog runs through the park.")),
        model_class=facts.get("model_class", "AutoModel"),
    )
    vocabulary = [_OWN_VOCABULARY] if facts.get("has_own_vocabulary") else []
    environment = Environment(
        loader=PackageLoader("hf_calib.reporting"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["text"] = as_text
    text = environment.get_template("card.md").render(
        metadata=_metadata(facts, name, use.hub_task, splits, is_smoothed) + "\n",
        name=name,
        base=facts.get("finetuned_from"),
        dataset=_dataset_name(facts),
        record=record,
        head=results.head,
        limits=[_LIMITS[name] for name in facts.get("limits", ())] + vocabulary,
        accepting=Template(use.accepting).substitute(
            example=_literal(facts.get("example_input", "A dog runs through the park."))
        ),
        objective=record.objective,
        calibration=calibration,
        smoothed=is_smoothed,
        training=facts.get("training", {}),
        splits=splits,
        metrics=list(dict.fromkeys(key for each in splits.values() for key in each if key not in ("loss", "tokens"))),
        metric_title=metric_title,
        use=use,
        code=code,
        is_local=repository is None,
        diagram=has_diagram and DIAGRAM_NAME,
    )
    return text + "\n"
