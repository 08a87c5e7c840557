"""Find the task that a run, a model or a file of predictions has."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from hf_calib.calibration.repairs import Repair
from hf_calib.calibration.results import Results
from hf_calib.errors import InputError
from hf_calib.io.atomic import read_json
from hf_calib.metrics.predictions import Predictions
from hf_calib.tasks import classification, continuations, generation, language_model, seq2seq, tagging, translation
from hf_calib.tasks.runner import Preprocessed, Runner
from hf_calib.tasks.task import TASKS, Task
from hf_calib.types import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from hf_calib.modeling.behaviour import Behaviour

# By the name of the recipe that trains it.
RECIPE_TASKS: dict[str, type[Task]] = {
    "translate": translation.Translation,
    "summarize": seq2seq.Summary,
    "transcribe": seq2seq.Transcript,
    "language-model": language_model.LanguageModel,
    "multiple-choice": continuations.Choices,
    "classify-text": classification.TextClasses,
    "classify-images": classification.ImageClasses,
    "tag-tokens": tagging.Tags,
}
_GENERATING = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "Seq2SeqLM")
_ADAPTED = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


@dataclass(frozen=True)
class ModelInfo:
    """What tells a model's task, where no record names it.

    Attributes:
        classes: The names of the model's class and its bases.
        targets: Once a trainer has probed it: "row" for one label a row, "classes" for a class at each position, or
            "tokens".
    """

    classes: tuple[str, ...]
    is_seq2seq: bool = False
    generates: bool = False
    several_labels: bool = False
    input_name: str = "input_ids"
    targets: str = ""

    def is_a(self, part_of_name: str) -> bool:
        return any(part_of_name in name for name in self.classes)

    @classmethod
    def of(cls, model: PreTrainedModel, behaviour: Behaviour | None = None) -> ModelInfo:
        from hf_calib.data.models import base_model, is_seq2seq, takes_several_labels
        from hf_calib.modeling.behaviour import predicts_tokens

        model, targets = base_model(model), ""
        if behaviour is not None and behaviour.one_label_per_row:
            targets = "row"
        elif behaviour is not None:
            targets = "tokens" if predicts_tokens(model, behaviour) else "classes"
        return cls(
            tuple(parent.__name__ for parent in type(model).__mro__),
            is_seq2seq(model),
            hasattr(model, "can_generate") and model.can_generate(),
            takes_several_labels(model) or (behaviour is not None and behaviour.alignment.several_labels),
            getattr(model, "main_input_name", ""),
            targets,
        )

    @classmethod
    def of_folder(cls, folder: Path) -> ModelInfo:
        config, adapter = (read_json(folder / name) for name in ("config.json", "adapter_config.json"))
        adapted = (adapter.get("auto_mapping") or {}).get("base_model_class") or _ADAPTED.get(
            adapter.get("task_type", ""), ""
        )
        name = (config.get("architectures") or [adapted])[0]
        return cls(
            (name,),
            bool(config.get("is_encoder_decoder")) or "Seq2Seq" in name or name.startswith("Whisper"),
            name.endswith(_GENERATING),
            config.get("problem_type") == "multi_label_classification",
            "input_features" if name.startswith("Whisper") else "input_ids",
        )


@dataclass(frozen=True)
class Unknown(Task):
    """The task of any other model, which can be trained and saved, but not run."""

    name = "other"

    def forward(self, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
        raise generation.cannot_predict(runner)


def task_of_model(model: ModelInfo, settings: Settings) -> Task:
    """`settings` is the `task` of its record, which names the task unless it is an older one."""
    kind = _named(settings["name"]) if "name" in settings else _writing(model, settings) or _classifying(model)
    return _made(kind, settings)


def task_of_predictions(predictions: Predictions) -> Task:
    about = predictions.about
    if "task" in about:
        return _made(_named(about["task"]), about)
    if "reference" in predictions.texts:
        return _made(_named(about.get("text_kind", "translation")), about)
    for key, kind in {"choices": continuations.Choices, "labels": classification.Labels, "tags": tagging.Tags}.items():
        if key in about:
            return _made(kind, about)
    return _made(generation.Tokens if predictions.is_grouped else Task, about)


def task_of_results(results: Results) -> Task:
    if results.record is None:
        return task_of_predictions(results.shown)
    task = task_of_model(ModelInfo.of_folder(results.path), results.record.task)
    if "name" in results.record.task:
        return task
    fits = not isinstance(task, Unknown) and task.outputs.kind == results.shown.about.get("kind")
    return task if fits else task_of_predictions(results.shown)


def _writing(model: ModelInfo, settings: Settings) -> type[Task] | None:
    """For a model that writes text."""
    if "choices" in settings:
        return continuations.Choices
    if settings.get("chat"):
        return language_model.ChatModel
    if model.is_seq2seq and model.input_name == "input_features":
        return seq2seq.Transcript
    if model.is_seq2seq and model.generates and model.input_name == "input_ids":
        return _named(settings.get("text_kind", "translation"))
    return language_model.LanguageModel if model.generates and not model.is_seq2seq else None


def _classifying(model: ModelInfo) -> type[Task]:
    """For a model that gives a class to each row, or to each position."""
    if model.is_a("ImageClassification"):
        return classification.ImageLabels if model.several_labels else classification.ImageClasses
    if model.is_a("SequenceClassification"):
        return classification.TextLabels if model.several_labels else classification.TextClasses
    if model.is_a("MaskedLM"):
        return language_model.MaskedLanguageModel
    if model.several_labels:
        return classification.Labels
    if model.is_a("TokenClassification"):
        return tagging.Tags
    by_targets: dict[str, type[Task]] = {"row": Task, "classes": tagging.Tags, "tokens": generation.Tokens}
    return by_targets.get(model.targets, Unknown)


def _named(name: str) -> type[Task]:
    if name not in TASKS:
        raise InputError(f"This run has the task {name!r}, which is unknown here. Import its class, or upgrade.")
    return TASKS[name]


def _made(kind: type[Task], settings: Settings) -> Task:
    return kind(**{each.name: settings[each.name] for each in fields(kind) if each.init and each.name in settings})
