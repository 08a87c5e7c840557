"""The model card."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from transformers.models.auto import modeling_auto

from hf_calib.data.models import base_model, task_of, without_wrappers
from hf_calib.reporting.names import METRIC_NAMES
from hf_calib.reporting.record import Record

DIAGRAM_NAME = "reliability.png"
_CALIBRATED = "test, after scaling"
_SPLIT_NAMES = {"eval": "validation", "test_calibrated": _CALIBRATED}
_HUB_TASKS = {"seq2seq": "text2text-generation", "causal": "text-generation", "masked": "fill-mask"}
_OTHER_TASKS = {
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "ImageClassification": "image-classification",
}
_AUTO_CLASSES = {"seq2seq": "Seq2SeqLM", "causal": "CausalLM", "masked": "MaskedLM"}


def as_text(value: Any) -> str:
    """Markdown that shows `value` as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|#&!~$])", r"\\\1", " ".join(str(value).split()))


def hub_id(name: Any) -> str | None:
    """`name` if it is a repository on the Hub. A local path must not reach the card."""
    is_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(name).exists()
    return name if is_id else None


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _by_split(results: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Each split's metrics, without timings."""
    prefixes = [name.removesuffix("_loss") for name in results if name.endswith("_loss")]
    splits: dict[str, dict[str, float]] = {}
    for key, value in results.items():
        prefix = max((prefix for prefix in prefixes if key.startswith(f"{prefix}_")), key=len, default=None)
        is_figure = isinstance(value, int | float) and math.isfinite(value)
        if prefix and is_figure and not key.endswith(("_runtime", "_per_second", "_time")):
            splits.setdefault(_SPLIT_NAMES.get(prefix, prefix), {})[key.removeprefix(f"{prefix}_")] = value
    return splits


def _kind(model: Any) -> tuple[str, str, str]:
    """The kind of usage snippet, the task on the Hub, and the class that loads the model."""
    base = base_model(model)
    for suffix, task in _OTHER_TASKS.items():
        if any(parent.__name__.endswith(suffix) for parent in type(base).__mro__):
            return "other", task, f"AutoModelFor{suffix}"
    kind = task_of(model, has_mask_token=True)
    if kind != "other":
        auto = getattr(modeling_auto, f"AutoModelFor{_AUTO_CLASSES[kind]}")
        if type(getattr(base, "config", None)) in auto._model_mapping:
            return kind, _HUB_TASKS[kind], auto.__name__
    stock = (parent.__name__ for parent in type(base).__mro__ if hasattr(transformers, parent.__name__))
    return "other", "other", next(stock, "AutoModel")


def write_model_card(
    folder: Path,
    model: Any,
    record: Record,
    results: Mapping[str, float],
    args: Any,
    *,
    repository: str | None,
    name: str | None,
    language: Any,
    license: str | None,
    tags: Any,
    finetuned_from: str | None,
    task: Any,
    dataset_id: Any,
    dataset_name: Any,
    dataset_config: Any,
    trained: bool,
    diagram: bytes | None = None,
    example_input: str = "A dog runs through the park.",
) -> None:
    model = without_wrappers(model)
    kind, hub_task, auto_class = _kind(model)
    name = name or (repository or folder.absolute().name).split("/")[-1]
    base = hub_id(finetuned_from or getattr(getattr(model, "config", None), "_name_or_path", None))
    dataset_ids = [each for each in _listed(dataset_id) if hub_id(each)]
    dataset_names = [Path(each).name if Path(each).is_absolute() else each for each in _listed(dataset_name)]
    dataset = {
        "name": ", ".join(dataset_names or dataset_ids) or "unnamed data",
        "type": (dataset_ids or ["custom"])[0],
    }
    if dataset_config:
        dataset["config"] = _listed(dataset_config)[0]
    splits = _by_split(results)
    index = [
        {
            "task": {"type": (_listed(task) or [hub_task])[0]},
            "dataset": {**dataset, "split": split},
            "metrics": [
                {"type": metric, "name": METRIC_NAMES.get(metric, metric), "value": value}
                for metric, value in metrics.items()
                if metric not in ("loss", "tokens")
            ],
        }
        for split, metrics in splits.items()
        if split != _CALIBRATED
    ]
    smoothed = bool(record.objective.get("label_smoothing_factor"))
    own_tags = ["hf_calib", *(["label-smoothing"] if smoothed else []), "generated_from_trainer"]
    metadata = {
        "library_name": "peft" if hasattr(model, "peft_config") else "transformers",
        "base_model": base,
        "language": _listed(language),
        "license": license,
        "datasets": dataset_ids,
        "tags": list(dict.fromkeys(_listed(tags) + _listed(getattr(model, "model_tags", None)) + own_tags)),
        "model-index": [{"name": name, "results": [result for result in index if result["metrics"]]}],
    }
    environment = Environment(
        loader=PackageLoader("hf_calib.reporting"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    # In a Python literal, a backtick is spelled out so that it cannot close the code block.
    environment.filters |= {"text": as_text, "literal": lambda value: repr(value).replace("`", r"\x60")}
    text = environment.get_template("card.md").render(
        metadata=yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False),
        name=name,
        base=base,
        dataset=dataset["name"] if dataset_names or dataset_ids else None,
        objective=record.objective,
        smoothed=smoothed,
        splits=splits,
        metrics=list(dict.fromkeys(key for each in splits.values() for key in each if key not in ("loss", "tokens"))),
        metric_names=METRIC_NAMES,
        args=args,
        kind=kind,
        trained=trained,
        hub_task=hub_task,
        threshold=record.threshold,
        head_temperature=record.temperatures["head_temperature"],
        auto_class=auto_class,
        location=repository or ".",
        example_input=example_input,
        temperature=record.temperatures["temperature"],
        diagram=diagram and DIAGRAM_NAME,
    )
    if diagram:
        (folder / DIAGRAM_NAME).write_bytes(diagram)
    (folder / "README.md").write_text(text + "\n", encoding="utf-8")
