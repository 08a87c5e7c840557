"""Models of tokens, and those among them that write text."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from hf_calib.calibration.repairs import Repair
from hf_calib.errors import InputError
from hf_calib.io.columns import TEXT_NAMES
from hf_calib.io.inputs import Inputs
from hf_calib.metrics.predictions import REASON, Predictions, Sentences
from hf_calib.outputs.base import WROTE_UNKNOWN, Outputs, Reference
from hf_calib.outputs.text import TableOfTexts, TextOutputs, TokenOutputs
from hf_calib.tasks import rules
from hf_calib.tasks.runner import Input, Loaded, Preprocessed, Runner, Split
from hf_calib.tasks.task import Task, decoded_columns, is_blank
from hf_calib.types import Cell, Example, Examples, Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_REFERENCE_NAMES = ("reference", "target", "answer", "completion", "output", "response", "summary", "label")
GENERATING_USAGE = """from transformers import AutoModelFor{0}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained($location)
model = AutoModelFor{0}.from_pretrained($location)
inputs = tokenizer($example, return_tensors="pt", return_token_type_ids=False)
tokens = model.generate(**inputs, max_new_tokens=40)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))"""


@dataclass(frozen=True)
class Tokens(Task):
    """Any model of tokens, measured against its reference text."""

    name = "tokens"
    outputs: ClassVar[type[Outputs]] = TokenOutputs
    supports_ood_detection = False

    def decode(self, loaded: Loaded, rows: Examples) -> Split:
        return Split(rows, decoded_columns(loaded, rows, text="input_ids"))

    def forward(self, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
        raise cannot_predict(runner)

    def references(self, loaded: Loaded, cells: Sequence[Cell], inputs: Inputs) -> list[Reference | None]:
        return [None if is_blank(cell) else cell for cell in cells]

    def _input_names(self) -> list[str]:
        return [*(self.input_columns or ("source", "src", "prompt")), *TEXT_NAMES]


@dataclass(frozen=True)
class AnotherSystem(Tokens):
    """A system whose texts are known only from a table."""

    name = "outputs"
    outputs = TableOfTexts


class GenerationOutput(NamedTuple):
    """`tokens` has the text of each token, and `log_probs` its repaired log-probability."""

    text: str
    tokens: list[str]
    log_probs: np.ndarray
    hit_limit: bool
    has_unknown: bool


class Written(NamedTuple):
    """The text for one input, why it is never accepted if there is a reason, and the outputs that it is made of."""

    text: str
    reason: str
    parts: list[GenerationOutput]


@dataclass(frozen=True)
class Generation(Tokens):
    """A model that writes text. A subclass gives `preprocess_split`, which takes the targets off a split's rows.

    Attributes:
        desmooth: Undo the smoothing when generating with the trained model.
        forced_tokens: How many tokens, such as that of the language, are put before the model's own.
    """

    outputs: ClassVar[type[TextOutputs]] = TextOutputs
    supports_ood_detection = True
    writes_words: ClassVar[bool] = True  # So that an output of marks alone is as good as empty.
    # Each gets the source and the output, and gives a reason to refuse it, or nothing.
    output_rules: ClassVar[tuple[Callable[[str, str], str], ...]] = (rules.loops,)

    desmooth: bool = False
    forced_tokens: int = 0
    generation_max_length: int | None = None
    num_beams: int | None = None

    def adapted_to(self, runner: Runner, splits: Mapping[str, Split]) -> Self:
        """A trainer's settings are kept, so that `predict` writes alike."""
        given = runner.generation_settings
        return replace(
            self,
            num_beams=self.num_beams or given.get("num_beams"),
            generation_max_length=self.generation_max_length or given.get("max_length"),
        )

    def forward(self, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
        written = self._written(runner, given, repair)
        log_probs = [np.concatenate([part.log_probs for part in each.parts]) for each in written]
        tokens = [[token for part in each.parts for token in part.tokens] for each in written]
        lengths = [[len(part.tokens) for part in each.parts] for each in written]
        sentences = Sentences(np.exp([each.mean() for each in log_probs]), None, tokens, log_probs)
        if any(len(own) > 1 for own in lengths):
            sentences = replace(sentences, part_lengths=lengths)
        texts = {"prediction": [each.text for each in written], REASON: [each.reason for each in written]}
        return Predictions.from_texts(sentences, texts=texts, about={"confidence_under": repair.as_json()})

    def _written(self, runner: Runner, given: Preprocessed, repair: Repair) -> list[Written]:
        pairs = zip(given.inputs, self._generate(runner, given.rows, repair), strict=True)
        return [Written(output.text, self._output_reason(each, output), [output]) for each, output in pairs]

    def _generate(self, runner: Runner, rows: Sequence[Example], repair: Repair) -> list[GenerationOutput]:
        from hf_calib.modeling.generation import decoded, generate_scored, on_device_of, padding_token

        pad, collate = padding_token(runner.processor, runner.model), self.collator(runner)
        tokenizer = getattr(runner.processor, "tokenizer", runner.processor)
        options, unknown = self._generation_options(runner) | {"pad_token_id": pad}, rules.unknown_token(tokenizer)

        def of_batch(numbers: list[int]) -> list[GenerationOutput]:
            batch = on_device_of(runner.model, collate([rows[number] for number in numbers]))
            results = generate_scored(runner.model, batch, options, pad, repair, self.forced_tokens)
            written = [result.tokens for result in results]
            spelled = spellings(tokenizer, np.concatenate(written), skip_special_tokens=True)
            return [
                GenerationOutput(
                    text, [spelled.get(int(token), "") for token in tokens], log_probs, hit_limit, unknown in tokens
                )
                for text, (tokens, log_probs, hit_limit) in zip(decoded(tokenizer, written), results, strict=True)
            ]

        lengths = [len(row["input_ids"]) for row in rows] if self.role == "text" else [0] * len(rows)
        return runner.map_batches(of_batch, range(len(rows)), lengths)

    def _generation_options(self, runner: Runner) -> Json:
        from hf_calib.losses.smoothing import Desmoother

        options: Json = {"do_sample": False, "num_return_sequences": 1, "num_beams": self.num_beams}
        if self.max_new_tokens:
            options["max_new_tokens"] = self.max_new_tokens
        else:
            options["max_length"] = self.generation_max_length
        if not self.desmooth:
            return options | {"logits_processor": None}
        repair = runner.desmoothing()
        if not repair.smoothing:
            logger.warning(
                "--desmooth does nothing: the model's smoothing is 0, or unknown. Give --label_smoothing_factor."
            )
        return options | {"logits_processor": [Desmoother(repair.smoothing, repair.prior)]}

    def _output_reason(self, given: Input, output: GenerationOutput) -> str:
        """Why this text is never accepted, if there is a reason."""
        source = given.value if isinstance(given.value, str) else ""
        lost_all_words = any(map(str.isalnum, source)) and not any(map(str.isalnum, output.text))
        if not output.text or (self.writes_words and lost_all_words):
            return rules.EMPTY
        for rule in self.output_rules:
            if reason := rule(source, output.text):
                return reason
        if output.hit_limit:
            return rules.TOO_LONG
        return WROTE_UNKNOWN if output.has_unknown else ""  # Decoding drops it, and with it a letter or a word.

    def _reference_names(self) -> list[str]:
        return list(_REFERENCE_NAMES)


def cannot_predict(loaded: Loaded) -> InputError:
    return InputError(
        "predict runs classifiers, language models and models that translate or transcribe, and this is a "
        f"{type(loaded.model).__name__}."
    )


def last_answer(row: Example) -> tuple[int, int]:
    """Where the last stretch of learned tokens starts and ends. In a row without any, both are its length."""
    is_learned = np.asarray(row.get("labels", row["input_ids"])) >= 0
    for name in ("completion_mask", "assistant_masks", "attention_mask"):
        is_learned &= np.asarray(row.get(name, 1)) != 0
    edges = np.flatnonzero(np.diff(is_learned, prepend=False, append=False))
    return (int(edges[-2]), int(edges[-1])) if len(edges) else (len(is_learned), len(is_learned))


def with_answers(split: Split, tokenizer: PreTrainedTokenizerBase) -> Split:
    """With each row's prompt as `source` and its answer as `reference`, unless it is running text."""
    texts: dict[str, list[str]] = {"source": [], "reference": []}
    for row in split.rows:
        start, end = last_answer(row)
        has_mask = "completion_mask" in row or "assistant_masks" in row
        if np.sum(row.get("attention_mask", [1] * start)[:start]) < (1 if has_mask else 2):
            return split
        for name, tokens in (("source", row["input_ids"][:start]), ("reference", row["input_ids"][start:end])):
            texts[name].append(tokenizer.decode(tokens, skip_special_tokens=True).strip())
    return replace(split, texts={**split.texts, **texts})


def real_tokens(row: Example, end: int | None = None) -> list[int]:
    """An encoded row's tokens up to `end`, without any padding."""
    tokens = np.asarray(row["input_ids"])[:end]
    if "attention_mask" in row:
        tokens = tokens[np.asarray(row["attention_mask"])[:end] != 0]
    return tokens.tolist()


def spellings(tokenizer: PreTrainedTokenizerBase, tokens: np.ndarray, **options: Any) -> dict[int, str]:
    """Each token as it reads inside a text. Alone, many would lose their leading space."""
    lead = tokenizer("a", add_special_tokens=False).input_ids
    skip, known = (
        len(tokenizer.decode(lead, **options)),
        [int(token) for token in np.unique(tokens) if token < len(tokenizer)],
    )
    spelled = tokenizer.batch_decode([[*lead, token] for token in known], **options)
    return {token: text[skip:] for token, text in zip(known, spelled, strict=True)}
