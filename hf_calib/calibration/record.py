"""`calibration.json` and the arrays beside it. Only this file reads or writes them. See `docs/formats.md`."""

import ast
import json
import logging
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import yaml
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from hf_calib.calibration.abstention import Abstention, RiskCurve
from hf_calib.calibration.choosing import Choice
from hf_calib.calibration.correctness import Correctness
from hf_calib.calibration.drift import MahalanobisDetector
from hf_calib.calibration.repairs import Desmoothing, Repair, Temperature
from hf_calib.calibration.sets import Sets
from hf_calib.calibration.thresholds import ThresholdRule
from hf_calib.errors import InputError
from hf_calib.io.atomic import json_text, read_json
from hf_calib.io.folder import CARD_NAME, RECORD_NAME, RunFolder
from hf_calib.metrics.answers import ANSWERS, Answers
from hf_calib.metrics.graders import Grader
from hf_calib.metrics.predictions import Predictions
from hf_calib.types import Json
from hf_calib.vision.temperature import temperature_in_words

logger = logging.getLogger(__name__)

PRIOR_NAME = "calibration/prior.safetensors"  # In a subfolder: some servers load every such file beside the weights.
FAMILIARITY_NAME = "calibration/familiarity.safetensors"
RECORD_FILES = [RECORD_NAME, PRIOR_NAME, FAMILIARITY_NAME]
FORMAT_VERSION = 5
_OWN_TAGS = ("hf_calib", "label-smoothing", "generated_from_trainer")
# That release's defaults. Only a classifier's own limit was kept, by its tokenizer.
_PAIR_LENGTH, _BLOCK_LENGTH = 256, 512


def size_and_nll(repaired: Predictions) -> list[float]:
    return [len(repaired.labels), float((repaired.confidence if repaired.nll is None else repaired.nll).mean())]


@dataclass(frozen=True)
class Calibration:
    """Everything that is fitted after training. It belongs to one set of weights, and more training drops it.

    Attributes:
        temperature: That of the lowest NLL, whichever repair was chosen. None once a repair is folded.
        repair: None until one has been chosen.
        was_asked_for: The user named the repair's method, so it is kept when the repair is fitted again.
        fallbacks: What to fold where `repair` cannot be, best first.
        folded: The weights hold `repair`, so it must not be applied again.
        held_out: Each candidate's scores on rows that it was not fitted on.
        threshold: For two classes, on the probability of class 1 that the saved weights give.
        threshold_rule: How it was chosen; None for one that was given.
        abstention, sets: On the repaired probabilities.
        label_thresholds: For several labels a row, where each is given: on its repaired probability.
        class_frequencies: The mean repaired probability of each class on the validation data.
        fitted_on: The number of targets that the repair was fitted on, and their NLL under it.
        unmet: Why `threshold_rule` gave no threshold.
        grader: What counts as right, for generated text.
        correctness: What gives `p_correct`: for "answers", and for any parts or wholes of them, such as "words".
        curve: The validation answers at each threshold. Drift is measured against it.
        levels: For a few usual errors, the threshold that could promise each.
        notes: What a reader should know of this fit. They are not stored.
    """

    temperature: float | None = None
    repair: Repair | None = None
    fallbacks: list[Repair] = field(default_factory=list)
    folded: bool = False
    held_out: dict[str, dict[str, float]] = field(default_factory=dict)
    was_asked_for: bool = False
    threshold: float | None = None
    threshold_rule: ThresholdRule | None = None
    abstention: Abstention | None = None
    sets: Sets | None = None
    class_frequencies: list[float] | None = None
    label_thresholds: list[float] | None = None
    fitted_on: list[float] | None = None
    unmet: str | None = None
    grader: Grader | None = None
    correctness: dict[str, Correctness] = field(default_factory=dict)
    curve: RiskCurve | None = None
    levels: dict[str, float | None] = field(default_factory=dict)
    notes: tuple[str, ...] = field(default=(), compare=False)

    @property
    def remaining_repair(self) -> Repair:
        """What is still to be applied to the logits of the saved weights."""
        if self.folded:
            return Repair()
        if self.repair is None and self.temperature is not None:
            return Temperature(self.temperature)
        return self.repair or Repair()

    @property
    def repaired_threshold(self) -> float | None:
        return self.remaining_repair.convert_threshold(self.threshold)

    @property
    def out_of_scope_share(self) -> float | None:
        """The share of rows of no class that its promise withstands."""
        return self.abstention.out_of_scope_share if self.abstention else None

    @property
    def score_name(self) -> str:
        """The column that a threshold is for."""
        if self.abstention is not None:
            return self.abstention.on
        return "p_correct" if len(self.correctness.get(ANSWERS, Correctness()).weights) > 1 else "confidence"

    def p_correct(self, answers: Answers, level: str = ANSWERS) -> np.ndarray | None:
        """Each answer's chance of being right. Until that is fitted it is the model's own, if the model has one."""
        if not self.has_p_correct_for(answers, level):
            return answers.own_chance
        return self.correctness[level].chance(answers.signals, answers.broken)

    def has_p_correct_for(self, answers: Answers, level: str = ANSWERS) -> bool:
        return level in self.correctness and self.correctness[level].weights.keys() <= answers.signals.keys()

    def scores(self, answers: Answers, on: str) -> np.ndarray:
        """What a threshold `on` "confidence" or "p_correct" is compared with; −inf where none may accept the answer."""
        scores: np.ndarray | None = answers.confidence
        if on == "p_correct":
            scores = self.p_correct(answers) if self.has_p_correct_for(answers) else None
        if scores is None:
            return np.full(len(answers.confidence), -np.inf)
        if answers.sentences is not None:
            lowest = np.full(1 + max(answers.example.max(initial=0), answers.sentences.example.max()), np.inf)
            np.minimum.at(lowest, answers.sentences.example, self.scores(answers.sentences, on))
            scores = np.minimum(scores, lowest[answers.example])
        return np.where(answers.refused, -np.inf, scores)

    def foldable_repairs(self, head_has_bias: bool) -> list[Repair]:
        """The repairs that weights can hold, best first. Without a bias, that is a temperature at most."""
        foldable = []
        for repair in (self.remaining_repair, *self.fallbacks):
            affine = repair.affine()
            if affine is not None and (affine.bias is None or head_has_bias):
                foldable.append(repair)
        return foldable or [Repair()]

    def was_fitted_on(self, repaired: Predictions) -> bool:
        """Whether these are the rows that the repair was fitted on. Where that is unknown, they are taken to be."""
        return self.fitted_on is None or bool(np.allclose(self.fitted_on, size_and_nll(repaired), rtol=1e-3, atol=1e-4))

    def without_promises(self) -> "Calibration":
        """Without all that rests on the answers as they were."""
        return replace(self, abstention=None, sets=None, correctness={}, curve=None, levels={})

    def without_decisions(self) -> "Calibration":
        """Without the thresholds that its rule chose, so that the rule chooses again. A given one stays."""
        if self.threshold_rule is None:
            return self
        return replace(self, threshold=None, label_thresholds=None, unmet=None)

    def with_temperature(self, temperature: float | None) -> "Calibration":
        """With it as the repair. Whatever rested on an earlier repair goes."""
        if self.repair is not None:
            logger.warning(f"The temperature takes the place of {self.repair}, and of any guarantee set under that.")
        return Calibration(temperature, threshold=self.threshold, threshold_rule=self.threshold_rule)

    def with_choice(self, choice: Choice, temperature: float | None) -> "Calibration":
        """With another repair. A threshold is on the unrepaired probabilities, so only that outlives the old one."""
        return Calibration(
            temperature,
            threshold=self.threshold,
            threshold_rule=self.threshold_rule,
            grader=self.grader,
            unmet=self.unmet,
            **vars(choice),
        )

    def after_folding(self, repair: Repair) -> "Calibration":
        """Guarantees that were set under another repair no longer hold, and are dropped."""
        kept = (
            self
            if repair == self.remaining_repair
            else replace(self.without_promises(), label_thresholds=None, fitted_on=None)
        )
        threshold = repair.convert_threshold(self.threshold)
        return replace(kept, temperature=None, repair=repair, fallbacks=[], folded=True, threshold=threshold)


@dataclass(frozen=True)
class Record:
    """How a saved model was trained, what was fitted to it, and what `predict` needs to run it.

    Attributes:
        objective: The settings of the loss; empty for a model from elsewhere.
        smoothing: The last ε that it was trained with.
        task: How its input is read and its output generated, and what its card says.
        format_version: That of the file which it was read from. It is always written in the latest.
    """

    objective: Json = field(default_factory=dict)
    prior: np.ndarray | None = field(default=None, compare=False)
    smoothing: float | None = None
    head_temperature: float | None = None
    calibration: Calibration = field(default_factory=Calibration)
    task: Json = field(default_factory=dict)
    familiarity: MahalanobisDetector | None = field(default=None, compare=False)
    format_version: int = field(default=FORMAT_VERSION, compare=False)

    @property
    def age(self) -> dict[str, bool]:
        """The versions of the format that this run began before. `task` carries that on."""
        marks = {"is_older_run": 3, "began_before_version_4": 4, "began_before_version_5": 5}
        return {name: True for name, version in marks.items() if self.format_version < version or self.task.get(name)}

    @property
    def head_in_words(self) -> str:
        """Its head temperature, and what that came from. Empty without one."""
        if self.head_temperature is None:
            return ""
        setting = self.objective.get("head_temperature", self.head_temperature)
        return temperature_in_words(self.head_temperature, setting, self.task.get("head", {}))

    def desmoothing(self) -> Desmoothing:
        """The repair that undoes the smoothing that the model was trained with."""
        if self.smoothing and self.prior is None and self.objective.get("smoothing_prior", "uniform") != "uniform":
            raise InputError(
                "Desmoothing needs the prior, which stayed with the run when this model was pushed or exported. Use "
                "the run's folder, or push it with include_prior=True."
            )
        return Desmoothing(self.smoothing or 0.0, self.prior)

    def write(self, folder: Path) -> None:
        """Into a folder that is being staged."""
        if self.prior is not None:
            (folder / PRIOR_NAME).parent.mkdir(exist_ok=True)
            (folder / PRIOR_NAME).write_bytes(safetensors.save({"prior": np.ascontiguousarray(self.prior)}))
        if (familiar := self.familiarity) is not None:
            arrays = {"means": familiar.means, "covariance": familiar.covariance, "limit": np.array([familiar.limit])}
            if familiar.usual_distances is not None:
                arrays["usual_distances"] = familiar.usual_distances
            (folder / FAMILIARITY_NAME).parent.mkdir(exist_ok=True)
            (folder / FAMILIARITY_NAME).write_bytes(
                safetensors.save({name: np.ascontiguousarray(each) for name, each in arrays.items()})
            )
        (folder / RECORD_NAME).write_text(json_text(self.as_json()), encoding="utf-8")

    def save(self, folder: str | Path) -> None:
        """Beside weights that are there already, whole or not at all."""
        with RunFolder(folder).saving("model", RECORD_NAME) as staging:
            self.write(staging)

    def as_json(self) -> Json:
        fitted = self.calibration
        repair = fitted.repair and fitted.repair.as_json() | {
            "folded": fitted.folded,
            "was_asked_for": fitted.was_asked_for,
            "fallbacks": [fallback.as_json() for fallback in fitted.fallbacks],
            "held_out": fitted.held_out,
        }
        return {
            "format_version": FORMAT_VERSION,
            "objective": self.objective,
            "prior_file": None if self.prior is None else PRIOR_NAME,
            "smoothing": self.smoothing,
            "temperatures": {
                "head_temperature": self.head_temperature,
                "distill_temperature": self.objective.get("distill_temperature"),
                "temperature": fitted.temperature,
            },
            "repair": repair,
            "threshold": fitted.threshold,
            "threshold_rule": fitted.threshold_rule and asdict(fitted.threshold_rule),
            "repaired_threshold": fitted.repaired_threshold,
            "abstention": fitted.abstention and asdict(fitted.abstention),
            "sets": fitted.sets and asdict(fitted.sets),
            "class_frequencies": fitted.class_frequencies,
            "label_thresholds": fitted.label_thresholds,
            "fitted_on": fitted.fitted_on,
            "unmet": fitted.unmet,
            "grader": fitted.grader and fitted.grader.as_json(),
            "correctness": {level: asdict(each) for level, each in fitted.correctness.items()},
            "levels": fitted.levels,
            "familiarity_file": None if self.familiarity is None else FAMILIARITY_NAME,
            "task": self.task,
            "curve": fitted.curve and fitted.curve.as_json(),
        }

    @classmethod
    def load(cls, folder: str | Path) -> "Record":
        RunFolder(folder).recover()
        return cls.read(Path(folder, RECORD_NAME))

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            content = json.loads(path.read_bytes())
            version = content["format_version"]
            if version <= FORMAT_VERSION:
                return cls._from_json(content, path.parent)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise InputError(
                f"{path} or an array beside it cannot be read ({error!r}). Restore it from the run."
            ) from None
        raise InputError(
            f"{path} has format_version {version}, which is newer than the {FORMAT_VERSION} that this release reads. "
            "Upgrade hf_calib."
        )

    @classmethod
    def find(cls, folder: str | Path | None) -> "Record | None":
        """The record in `folder`, if that is a folder and has one."""
        if not folder or not Path(folder).is_dir():
            return None
        RunFolder(folder).recover()
        return cls.load(folder) if Path(folder, RECORD_NAME).exists() else None

    @classmethod
    def _from_json(cls, content: Json, folder: Path) -> "Record":
        """Later versions only added keys and repairs, so earlier ones are read by their absence."""
        objective, temperatures = dict(content["objective"]), content["temperatures"]
        # From its bytes: Windows cannot replace a file that is mapped into memory.
        prior = safetensors.load((folder / PRIOR_NAME).read_bytes())["prior"].copy() if content["prior_file"] else None
        smoothing = content.get("smoothing", objective.get("label_smoothing_factor"))
        task, version = content.get("task", {}), content["format_version"]
        task = task_of_version_1(folder) if version == 1 else task
        task = task if "name" in task else with_training_facts(task, folder)
        return cls(
            objective,
            prior,
            smoothing,
            temperatures["head_temperature"],
            _calibration_in(content),
            task,
            _familiarity_in(content, folder),
            version,
        )


def _calibration_in(content: Json) -> Calibration:
    temperatures, repair = content["temperatures"], content.get("repair") or {}
    return Calibration(
        temperature=temperatures["temperature"],
        repair=Repair.from_json(repair) if repair else None,
        fallbacks=[Repair.from_json(fallback) for fallback in repair.get("fallbacks", ())],
        folded=repair.get("folded", False),
        was_asked_for=repair.get("was_asked_for", False),
        held_out=repair.get("held_out", {}),
        threshold=content.get("threshold"),
        threshold_rule=ThresholdRule.from_json(content["threshold_rule"]) if content.get("threshold_rule") else None,
        abstention=Abstention(**content["abstention"]) if content.get("abstention") else None,
        sets=Sets(**{"counts_own": True} | content["sets"]) if content.get("sets") else None,
        class_frequencies=content.get("class_frequencies"),
        label_thresholds=content.get("label_thresholds"),
        fitted_on=content.get("fitted_on"),
        unmet=content.get("unmet"),
        grader=Grader(content["grader"]["name"], content["grader"]["min_quality"])
        if content.get("grader")
        else grader_of_promise(content),
        correctness={level: Correctness(**each) for level, each in content.get("correctness", {}).items()},
        curve=RiskCurve(**content["curve"]) if content.get("curve") else None,
        levels=content.get("levels", {}),
    )


def _familiarity_in(content: Json, folder: Path) -> MahalanobisDetector | None:
    if not content.get("familiarity_file"):
        return None
    arrays = safetensors.load((folder / FAMILIARITY_NAME).read_bytes())
    limit = float(arrays.pop("limit")[0])
    return MahalanobisDetector(**{name: values.copy() for name, values in arrays.items()}, limit=limit)


def task_of_version_1(folder: Path) -> Json:
    """The input's length and prefix, and the card's facts, as later records hold them under `task`."""
    config, task = read_json(folder / "config.json"), {}
    if "SequenceClassification" in "".join(config.get("architectures") or ()):
        truncation = read_json(folder / "tokenizer.json").get("truncation") or {}
        task["max_length"] = truncation.get("max_length", _PAIR_LENGTH)
    elif (folder / "tokenizer_config.json").is_file():
        is_seq2seq = config.get("is_encoder_decoder") or (
            read_json(folder / "adapter_config.json").get("task_type") == "SEQ_2_SEQ_LM"
        )
        task["max_length"] = _PAIR_LENGTH if is_seq2seq else _BLOCK_LENGTH

    facts = _card_facts(_own_card(folder))
    example = re.fullmatch(r"(.*)(A dog runs through the park\.|Berlin)", facts.get("example_input", ""), re.DOTALL)
    if example and "translation" in facts.get("tags", ()):
        task["prefix"] = example[1]
    return task | ({"card": facts} if facts else {})


def with_training_facts(task: Json, folder: Path) -> Json:
    """Before records named their task, only the card had the training settings and the library."""
    card = _own_card(folder)
    rows = re.findall(
        r"^\| (learning rate|\w+ in a batch, on each device|devices × .+|steps|epochs|seed) \| (.+) \|$", card, re.M
    )
    facts = {"training": dict(rows), "library": ("peft" if "\nlibrary_name: peft" in card else "")}
    return (
        task | {"card": {name: value for name, value in facts.items() if value} | task.get("card", {})}
        if card
        else task
    )


def _own_card(folder: Path) -> str:
    card = (folder / CARD_NAME).read_text("utf-8", "replace") if (folder / CARD_NAME).is_file() else ""
    return card if " with `hf_calib`" in card else ""


def _card_facts(card: str) -> Json:
    try:
        metadata = dict(yaml.safe_load(card.removeprefix("---").partition("\n---\n")[0]))
    except (yaml.YAMLError, TypeError, ValueError):
        return {}  # Edited by hand, which must not keep the model from opening.
    result = ((metadata.get("model-index") or [{}])[0].get("results") or [{}])[0]
    dataset = result.get("dataset", {})
    example = re.search(r"^inputs = tokenizer\((['\"].*['\"]), return_tensors", card, re.MULTILINE)
    facts = {
        "language": metadata.get("language"),
        "license": metadata.get("license"),
        "finetuned_from": metadata.get("base_model"),
        "tags": [tag for tag in metadata.get("tags", ()) if tag not in _OWN_TAGS],
        "tasks": result.get("task", {}).get("type"),
        "dataset_tags": metadata.get("datasets"),
        "dataset": [name for name in [dataset.get("name")] if name not in (None, "unnamed data")],
        "dataset_args": dataset.get("config"),
        "example_input": example and ast.literal_eval(example[1]),
    }
    return {name: value for name, value in facts.items() if value}


def grader_of_promise(record: Json) -> Grader | None:
    """Before version 4, only a promise said what counts as right."""
    if (least := (record.get("abstention") or {}).get("min_quality")) is None:
        return None
    return Grader(
        {"summary": "rouge_l", "transcript": "word_accuracy"}.get(record.get("task", {}).get("text_kind"), "chrf"),
        least,
    )
