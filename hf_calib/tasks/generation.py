"""A model that writes text: its outputs, their grading, and their chance of being right."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs.base import Repair
from hf_calib.calibration.repairs.desmoothing import Desmoothing
from hf_calib.calibration.repairs.temperature import Temperature
from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.columns import candidates
from hf_calib.metrics.answers import Answers, log_odds
from hf_calib.metrics.graders import COLUMN, QUALITY, SCORES, Grader, as_verdicts
from hf_calib.metrics.predictions import REASON, Predictions
from hf_calib.metrics.sentences import Sentences
from hf_calib.metrics.signals import text_signals, word_signals, words_kept
from hf_calib.metrics.texts import words_in
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.answers import texts_section
from hf_calib.reporting.findings import Learning
from hf_calib.reporting.page import Section
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import ANSWERS, Answer, Input, Measurement, Split
from hf_calib.tasks import output_rules
from hf_calib.tasks.tokens import Tokens, spellings

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from hf_calib.run.saved import SavedModel

WORDS = "words"
_WORD = pa.struct({"word": pa.string(), "p_correct": pa.float64()})
_REFERENCE_NAMES = ("reference", "target", "answer", "completion", "output", "response", "summary", "label")


class Written(NamedTuple):
    """`tokens` has the text of each token, and `log_probs` its repaired log-probability."""

    text: str
    tokens: list[str]
    log_probs: np.ndarray
    fault: str


@dataclass
class Generation(Tokens):
    """Its confidence is the geometric mean of its tokens' repaired probabilities.

    Attributes:
        desmooth: Undo the smoothing when generating with the trained model.
        forced_tokens: How many tokens, such as that of the language, are put before the model's own.
    """

    levels = (ANSWERS, WORDS)
    usual_score: ClassVar[str] = "chrf"
    writes_words: ClassVar[bool] = True  # So that an output of marks alone is as good as empty.
    # Each gets the source and the output.
    rules: ClassVar[tuple[Callable[[str, str], str], ...]] = (output_rules.loops,)

    desmooth: bool = False
    forced_tokens: int = 0
    generation_max_length: int | None = None
    num_beams: int | None = None

    def watches_inputs(self, splits: Mapping[str, Split]) -> bool:
        return all("reference" in split.texts for split in splits.values())

    def processors(self, scorer: Scorer) -> list[Any] | None:
        """For the smoothing that the model was trained with or, where no record says, that of the trainer's flags."""
        from hf_calib.calibration.desmoothing import Desmoother

        if not self.desmooth:
            return None
        repair = scorer.record.desmoothing()
        if not scorer.record.objective and hasattr(scorer, "args"):
            repair = Desmoothing(scorer.args.label_smoothing_factor, getattr(scorer, "prior", None))
        if not repair.smoothing:
            logger.warning(
                "--desmooth does nothing: the model's smoothing is 0, or unknown. Give --label_smoothing_factor."
            )
        return [Desmoother(repair.smoothing, repair.prior)]

    # Generating.

    def _take_generation_flags(self, scorer: Scorer) -> None:
        """A trainer's arguments outrank the model's own settings, and are kept so that `predict` writes alike."""
        args = getattr(scorer, "args", None)
        self.num_beams = self.num_beams or getattr(args, "generation_num_beams", None)
        self.generation_max_length = self.generation_max_length or getattr(args, "generation_max_length", None)

    def inputs_of(self, scorer: Scorer, split: Split) -> Sequence[Input]:
        """The split's rows without their targets."""
        raise NotImplementedError

    def outputs(self, scorer: Scorer, inputs: Sequence[Input], repair: Repair) -> Sequence[Any]:
        from hf_calib.modeling.generation import decoded, on_device_of, padding_token
        from hf_calib.modeling.scored_generation import generate_scored

        self._take_generation_flags(scorer)
        pad, collate = padding_token(scorer.processing_class, scorer.model), self.collator(scorer)
        tokenizer = getattr(scorer.processing_class, "tokenizer", scorer.processing_class)
        length = (
            {"max_new_tokens": self.max_new_tokens}
            if self.max_new_tokens
            else {"max_length": self.generation_max_length}
        )
        options = {
            "do_sample": False,
            "num_return_sequences": 1,
            "num_beams": self.num_beams,
            "pad_token_id": pad,
            **length,
        }
        options["logits_processor"] = self.processors(scorer)  # type: ignore[assignment]

        def written(numbers: list[int]) -> list[Written]:
            given = [inputs[number] for number in numbers]
            batch = on_device_of(scorer.model, collate([each.row for each in given]))
            results = generate_scored(scorer.model, batch, options, pad, repair, self.forced_tokens)
            spelled = spellings(tokenizer, np.concatenate([each.tokens for each in results]), skip_special_tokens=True)
            return [
                Written(
                    text,
                    [spelled.get(int(token), "") for token in each.tokens],
                    each.log_probs,
                    self._fault(source, text, each.hit_limit),
                )
                for source, each, text in zip(
                    given, results, decoded(tokenizer, [each.tokens for each in results]), strict=True
                )
            ]

        lengths = [len(given.row["input_ids"]) for given in inputs] if self.role == "text" else [0] * len(inputs)
        return scorer.map_batches(written, range(len(inputs)), lengths)

    def _fault(self, given: Input, text: str, hit_limit: bool) -> str:
        source = given.value if isinstance(given.value, str) else ""
        if not text or (self.writes_words and any(map(str.isalnum, source)) and not any(map(str.isalnum, text))):
            return output_rules.EMPTY
        return next(filter(None, (rule(source, text) for rule in self.rules)), output_rules.TOO_LONG * hit_limit)

    def measure(self, scorer: Scorer, split: Split, prefix: str) -> Measurement:
        metrics, predictions = super().measure(scorer, split, prefix)
        if "reference" not in predictions.texts:
            return Measurement(metrics, predictions)
        return Measurement(
            metrics,
            self.with_outputs(
                scorer, predictions, self.inputs_of(scorer, split), scorer.record.calibration.remaining_repair
            ),
        )

    def with_outputs(
        self, scorer: Scorer, predictions: Predictions, inputs: Sequence[Input], repair: Repair
    ) -> Predictions:
        written = self.outputs(scorer, inputs, repair)
        texts, log_probs = [each.text for each in written], [each.log_probs for each in written]
        faults = [self.input_fault(scorer, given) for given in inputs] if self.role == "text" else [""] * len(texts)
        sentences = Sentences(
            np.exp([each.mean() for each in log_probs]),
            SCORES[self.usual_score][0](texts, predictions.texts["reference"]),
            [each.tokens for each in written],
            log_probs,
        )
        reasons = [fault or each.fault for fault, each in zip(faults, written, strict=True)]
        about = {name: value for name, value in predictions.about.items() if name != "grader"}
        return replace(
            predictions,
            texts=predictions.texts | {"prediction": texts, REASON: reasons},
            about=about | {"confidence_under": repair.as_json()},
            sentences=sentences,
        )

    def answer(self, scorer: Scorer, given: Input, output: Any, calibration: Calibration) -> Answer:
        answer = {
            "prediction": output.text,
            "confidence": float(np.exp(output.log_probs.mean())),
            "reason": output.fault,
        }
        is_broken = bool(output.fault or self.input_fault(scorer, given))
        if (correctness := calibration.correctness.get(ANSWERS)) is not None:
            signals = text_signals([output.log_probs]) | {"confidence": log_odds(np.array([answer["confidence"]]))}
            answer["p_correct"] = float(correctness.chance(signals, is_broken)[0])
        if (correctness := calibration.correctness.get(WORDS)) is not None:
            chances = correctness.chance(word_signals(output.text, output.tokens, output.log_probs), is_broken)
            answer[WORDS] = [
                {"word": word, "p_correct": float(each)}
                for word, each in zip(words_in(output.text), chances, strict=True)
            ]
        return answer

    def answer_columns(self, scorer: Scorer) -> dict[str, pa.DataType]:
        return {WORDS: pa.list_(_WORD)}

    # Grading.

    def grader(self, request: Request, stored: Calibration, predictions: Predictions) -> Grader | None:
        if predictions.sentences is None:
            return None
        if request.correct_column is not None:
            return Grader(COLUMN + request.correct_column)
        if request.grader is not None:
            return Grader(request.grader, request.min_quality, may_import=True)
        earlier = stored.grader or self.usual_grader(predictions)
        if request.min_quality is None:
            return earlier
        has_scores = earlier is not None and earlier.min_quality is not None
        return (
            replace(earlier, min_quality=request.min_quality)
            if earlier and has_scores
            else Grader(self.usual_score, request.min_quality)
        )

    def usual_grader(self, predictions: Predictions) -> Grader | None:
        return Grader(self.usual_score)

    def graded(self, predictions: Predictions, grader: Grader | None) -> Predictions:
        sentences = predictions.sentences
        if sentences is None or grader is None or predictions.about.get("grader") == grader.as_json():
            return predictions
        correct: np.ndarray | None
        if grader.name.startswith(COLUMN):
            name = grader.name.removeprefix(COLUMN)
            if not (matches := candidates(predictions.columns, [name])):
                raise InputError(
                    f"--correct_column: there is no column {name!r}. Found: {', '.join(predictions.columns)}."
                )
            correct = as_verdicts(list(predictions.columns[matches[0]]), name)
        elif grader.name in (self.usual_score, QUALITY) and sentences.quality is not None:
            correct = sentences.quality >= grader.min_quality
        elif "reference" not in predictions.texts or "prediction" not in predictions.texts:
            raise InputError(f"--grader {grader.name} needs the columns prediction and reference.")
        else:
            is_allowed = grader.may_import or not grader.is_function
            correct = (
                grader.verdicts(predictions.texts["prediction"], predictions.texts["reference"]) if is_allowed else None
            )
        return replace(
            predictions,
            sentences=replace(sentences, correct=correct),
            about=predictions.about | {"grader": grader.as_json()},
        )

    def answers(self, predictions: Predictions, calibration: Calibration, level: str = ANSWERS) -> Answers | None:
        under = calibration.remaining_repair.as_json()
        if predictions.sentences is None or predictions.about.get("confidence_under", under) != under:
            return None
        sentences: Any = self.graded(predictions, calibration.grader or self.usual_grader(predictions)).sentences
        if level == WORDS:
            return _word_answers(predictions, sentences)
        if sentences.correct is None:
            return None
        if sentences.log_probs is not None:
            signals, grader = text_signals(sentences.log_probs), calibration.grader
            if grader is not None and grader.min_quality is not None:
                del signals["total"]  # The chance of these very tokens matters where an answer is all or nothing.
            return Answers.of(sentences.confidence, sentences.correct, signals)
        is_share = 0 <= sentences.confidence.min() <= sentences.confidence.max() <= 1
        return Answers.of(
            sentences.confidence, sentences.correct, None if is_share else {"score": sentences.confidence}
        )

    def truth_columns(self) -> list[str]:
        return list(_REFERENCE_NAMES)

    def verdicts(self, answers: Sequence[Answer], truths: Sequence[Any], calibration: Calibration) -> list[list[bool]]:
        grader = calibration.grader or Grader(self.usual_score)
        if grader.name.startswith(COLUMN) or (grader.is_function and not grader.may_import):
            raise InputError(f"An answer is right if {grader}. To judge these, give --correct_column or --grader.")
        return [[bool(each)] for each in grader.verdicts([each["prediction"] for each in answers], [*map(str, truths)])]

    def learning(self, analysis: Analysis) -> Learning:
        """Right answers count, though the tokens differ from the reference's, as `One.` does from `one`."""
        learning, judged = super().learning(analysis), analysis.judged.get(ANSWERS)
        if learning.has_learned or judged is None or not (references := analysis.predictions.texts.get("reference")):
            return learning
        right, commonest = judged.metrics["accuracy"], max(Counter(references).values()) / len(references)
        if (right.low or 0) <= commonest:
            return learning
        facts = f"{right.value:.1%} of its answers are right. Always giving the commonest would get {commonest:.1%}."
        return learning._replace(has_learned=True, verdict="Yes.", facts=facts)

    def sections(self, analysis: Analysis) -> list[Section]:
        return [texts_section(analysis.predictions, analysis.judged), *super().sections(analysis)]

    def remarks(self, scorer: Scorer, calibration: Calibration) -> list[str]:
        if ANSWERS not in calibration.correctness:
            return [
                "There is no p_correct, since this model's answers were never graded. Its confidence only ranks them. "
                "To get one, run hf-calib calibrate with prompts and their right answers."
            ]
        return [f"p_correct is the chance that {calibration.grader}. The confidence only ranks the outputs."]

    def card_notes(self, calibration: Calibration) -> list[str]:
        notes = [f"An answer counts as right if {calibration.grader}."] if calibration.grader else []
        if self.desmooth:
            notes.append(
                "Its texts were generated with the smoothing undone (`--desmooth`), which `generate` alone does not do."
            )
        if calibration.folded and isinstance(repair := calibration.repair, Temperature):
            notes.append(
                f"The weights divide the logits by {repair.temperature:.4g}, which also acts on sampling. To sample as "
                f"before the repair, divide your `temperature` by {repair.temperature:.4g}."
            )
        return notes

    # Exporting.

    def exported(self, model: "SavedModel", predictions: Predictions, repair: Repair) -> Predictions | None:
        """A temperature keeps what greedy decoding gives, and changes what a beam finds."""
        view = super().exported(model, predictions, repair)
        if view is None or view.sentences is None:
            return view
        searches = (self.num_beams or model.model.generation_config.num_beams or 1) > 1 and repair.method != "none"
        if (
            not (searches or model.record.task.get("desmooth"))
            and view.about.get("confidence_under") == repair.as_json()
        ):
            return replace(view, about=view.about | {"confidence_under": Repair().as_json()})
        note = (
            "Figures of generated text are left off the card, since these weights may write a little differently. To "
            "measure them, run hf-calib calibrate on the export."
        )
        texts = {name: values for name, values in view.texts.items() if name != "prediction"}
        return replace(view, texts=texts, sentences=None, notes=(note,))

    def for_guarantees(self, model: "SavedModel", predictions: Predictions, repair: Repair) -> Predictions | None:
        view = self.exported(model, predictions, repair)
        return view if view is not None and view.sentences is not None else None


def _word_answers(predictions: Predictions, sentences: Sentences) -> Answers | None:
    """By people's word labels where there are any, and else by the reference."""
    texts, references = predictions.texts.get("prediction"), predictions.texts.get("reference")
    if (
        texts is None
        or sentences.tokens is None
        or sentences.log_probs is None
        or not (sentences.word_ok or references)
    ):
        return None
    labels = sentences.word_ok or [words_kept(*pair) for pair in zip(texts, references or (), strict=True)]
    rows = [row for row, each in enumerate(labels) if each is not None and 0 < len(each) == len(words_in(texts[row]))]
    if not rows:
        return None
    parts = [word_signals(texts[row], sentences.tokens[row], sentences.log_probs[row]) for row in rows]
    signals = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    example = np.repeat(rows, [len(part["own"]) for part in parts])
    return Answers.of(expit(signals["own"]), np.concatenate([labels[row] for row in rows]), signals, example)


class LazyRows(Sequence[Any]):
    """A recording's features take a megabyte, so each row is made when it is needed."""

    def __init__(self, size: int, make: Callable[[int], Any]) -> None:
        self._size, self._make = size, make

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        if index >= self._size:
            raise IndexError(index)
        return self._make(int(index))
