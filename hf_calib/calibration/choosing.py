"""Choose a repair by how it does on validation rows that it was not fitted on. The method is this project's own.

Candidates come simplest first, "none" at the head. One takes the lead only if it is clearly better than the leader in
NLL, in the squared error of the top confidence or in ECE, and not clearly worse in NLL. A clearly worse ECE rules it
out too, unless the squared error says otherwise. A classifier may give back some of the NLL that a repair has gained,
for a top confidence that is clearly better by both other measures.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from hf_calib.calibration.evidence import FOLDS, Relations, Rows
from hf_calib.calibration.repairs import MATCHED, REPAIRS, Repair, Temperature, TopLabel, match_confidence
from hf_calib.errors import InputError
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.measures import top_label_bins
from hf_calib.metrics.predictions import Predictions

_FEWEST_EXAMPLES = 20
# The probabilities that a choice, and then the last fit, look at. More would cost time and change nothing.
_CHOICE_VALUES, _FIT_VALUES, _ALWAYS_ROWS = 300_000, 2_000_000, 5000
# A lower calibration error is worth this many nats, which is 1% of perplexity.
_AFFORDABLE_NLL = 0.01
_UNSEEN_MISTAKES = 3  # Where up to this many are to be expected, it is no surprise to see none.


class Candidate(NamedTuple):
    kind: type[Repair]
    fit: Callable[[Rows], Repair]


class RepairData(Protocol):
    """Validation data, in a form that repairs can be fitted to and scored on. Rows are numbers of examples."""

    predictions: Predictions

    def candidates(self) -> dict[str, Candidate]:
        """Simplest first."""

    def repaired(self, repair: Repair, rows: Rows) -> Predictions: ...


@dataclass(frozen=True)
class Choice:
    """`fallbacks` are the best that fold into weights where `repair` may not, best first."""

    repair: Repair
    fallbacks: list[Repair] = field(default_factory=list)
    held_out: dict[str, dict[str, float]] = field(default_factory=dict)
    was_asked_for: bool = True


class StoredScores:
    """Predictions with every class's probability, or with that of the top class alone."""

    def __init__(self, predictions: Predictions, several_labels: bool = False) -> None:
        # Without the texts, which each fold would copy.
        self.predictions = replace(predictions, texts={}, columns={}, views={}, sentences=None)
        self._several_labels = several_labels

    def candidates(self) -> dict[str, Candidate]:
        return {
            name: Candidate(kind, partial(self._fit, fit))
            for kind in sorted(REPAIRS.values(), key=lambda kind: kind.complexity)
            if kind.is_for_labels in (None, self._several_labels) and not kind.why_unfit(self.predictions)
            for name, fit in kind.variants().items()
        }

    def _fit(self, fit: Callable[[Predictions], Repair], rows: Rows) -> Repair:
        return fit(self.predictions.select(rows))

    def repaired(self, repair: Repair, rows: Rows) -> Predictions:
        return repair.repaired(self.predictions.select(rows))


class TokenScores:
    """A few numbers for each token in place of its logits: its confidence and NLL at a grid of temperatures.

    Both are smooth in the temperature, so a polynomial through the grid gives them anywhere within it.
    """

    _NODES, _REACH = 7, 1.5

    @classmethod
    def betas(cls, temperature: float) -> list[float]:
        """The inverse temperatures to measure at: 1, and Chebyshev's nodes around that of the lowest NLL."""
        return [1.0, *cls._REACH ** np.cos(np.linspace(np.pi, 0, cls._NODES)) / temperature]

    def __init__(
        self, temperature: float, example: np.ndarray, correct: np.ndarray, log_confidence: np.ndarray, nll: np.ndarray
    ) -> None:
        from scipy.interpolate import BarycentricInterpolator

        self._log_confidence, self._nll = log_confidence, nll
        self._grid = np.array(self.betas(temperature)[1:])
        self._weights_at = BarycentricInterpolator(np.log(self._grid), np.eye(self._NODES))
        confidence = np.exp(log_confidence[:, 0], dtype=np.float64)
        self.predictions = Predictions(np.ones(len(correct), int), correct.astype(int), confidence, example=example)

    def candidates(self) -> dict[str, Candidate]:
        return {
            "none": Candidate(Repair, lambda rows: Repair()),
            "temperature": Candidate(Temperature, self._lowest_nll),
            MATCHED: Candidate(Temperature, self._matched),
            "top_label": Candidate(TopLabel, lambda rows: TopLabel.fit(self.predictions.select(rows))),
        }

    def _at(self, beta: float, curves: np.ndarray) -> Any:
        return curves[..., 0] if beta == 1 else curves[..., 1:] @ self._weights_at(np.log(beta))

    def _targets(self, rows: Rows) -> np.ndarray:
        return np.isin(self.predictions.units, rows)

    def _lowest_nll(self, rows: Rows) -> Repair:
        mean_nll = self._nll[self._targets(rows)].mean(0, dtype=np.float64)
        betas = np.geomspace(self._grid[0], self._grid[-1], 801)
        return Temperature(float(1 / betas[(self._weights_at(np.log(betas)) @ mean_nll[1:]).argmin()]))

    def _matched(self, rows: Rows) -> Repair:
        targets = self._targets(rows)
        mean_confidence = np.exp(self._log_confidence[targets]).mean(0, dtype=np.float64)
        accuracy, limits = self.predictions.correct[targets].mean(), (self._grid[0], self._grid[-1])
        return Temperature(
            match_confidence(lambda beta: self._at(beta, mean_confidence), accuracy, limits), "confidence"
        )

    def repaired(self, repair: Repair, rows: Rows) -> Predictions:
        beta, targets = 1 / repair.temperature if isinstance(repair, Temperature) else 1, self._targets(rows)
        confidence = np.exp(self._at(beta, self._log_confidence[targets])).clip(0, 1)
        kept = self.predictions
        return Predictions(
            kept.labels[targets], kept.predicted[targets], confidence, self._at(beta, self._nll[targets])
        )


def choose(
    data: RepairData, method: str = "auto", temperature: float | None = None, relations: Relations | None = None
) -> Choice:
    """`method` is "auto" or a repair's name. `temperature` is that of the lowest NLL on all rows, if known."""
    candidates, predictions = data.candidates(), data.predictions

    def fitted(name: str) -> Repair:
        if name == "temperature" and temperature is not None:
            return Temperature(temperature)
        return candidates[name].fit(_sample(predictions, _FIT_VALUES))

    if method not in ("auto", *candidates) and not (method == "temperature" and temperature is not None):
        reason = REPAIRS[method].why_unfit(predictions) or "is for one label a row"
        raise InputError(f"The repair {method!r} {reason}. Use --repair auto.")
    if method in ("none", "temperature"):
        return Choice(fitted(method))
    if method != "auto" and predictions.probs is None and temperature is not None:
        return Choice(fitted(method), [fitted("temperature")])

    rows = _sample(predictions, _CHOICE_VALUES)
    relations = relations or Relations(np.arange(predictions.num_examples))
    different = len(np.unique(relations.inputs[rows]))
    rivals = [name for name, each in candidates.items() if each.kind.competes(predictions, different)]
    folds = relations.folds(rows)
    has_choice = len(rivals) > 1 and _allows_a_choice(predictions, folds)
    scores = _held_out_scores(data, rivals, folds, relations) if has_choice else {}
    best = partial(_best, scores, may_trade_nll=not predictions.is_grouped)
    winner = fitted(best(scores) if method == "auto" else method)
    fallbacks = [best(names) for names in _foldable_instead(winner, {name: candidates[name].kind for name in scores})]
    held_out = {name: {measure: float(draws[0]) for measure, draws in scores[name].items()} for name in scores}
    return Choice(winner, [fitted(name) for name in dict.fromkeys(fallbacks)], held_out, method != "auto")


def _foldable_instead(winner: Repair, kinds: Mapping[str, type[Repair]]) -> list[list[str]]:
    """Where weights cannot hold the winner: the rivals that a head with a bias can hold, then those for one without."""
    groups = []
    if (affine := winner.affine()) is None:
        groups.append([name for name, kind in kinds.items() if kind.apply is Repair.apply])
    if affine is None or affine.bias is not None:
        groups.append([name for name, kind in kinds.items() if kind is Temperature])
    return groups


def _best(scores: dict[str, dict[str, np.ndarray]], among: Iterable[str], may_trade_nll: bool) -> str:
    leader = "none"
    for name in among:
        if _beats(scores[name], scores[leader], scores["none"] if may_trade_nll else None):
            leader = name
    return leader


def refitter(repair: Repair, predictions: Predictions) -> Callable[[Predictions], Repair]:
    """How `repair` was fitted to these. A record does not name the variant, so it is the one that comes nearest."""
    fits = list(type(repair).variants().values()) or [lambda rows: repair]

    def on_sample(fit: Callable[[Predictions], Repair], rows: Predictions) -> Repair:
        return fit(rows.select(_sample(rows, _FIT_VALUES)))

    def distance(fit: Callable[[Predictions], Repair]) -> float:
        refitted, own = (each.repaired(few).confidence for each in (on_sample(fit, few), repair))
        return float(np.abs(refitted - own).sum())

    few = predictions.select(_sample(predictions, _FIT_VALUES))
    return partial(on_sample, fits[0] if len(fits) == 1 else min(fits, key=distance))


def _allows_a_choice(predictions: Predictions, folds: list[tuple[Rows, Rows]]) -> bool:
    if sum(len(others) > 0 for others, _ in folds) < FOLDS or len(predictions.labels) < _FEWEST_EXAMPLES:
        return False
    # Otherwise any sharpening would win, though the model may well be right to doubt this little.
    return not predictions.correct.all() or (1 - predictions.confidence).sum() >= _UNSEEN_MISTAKES


def _sample(predictions: Predictions, most_values: int) -> Rows:
    examples = np.unique(predictions.units)
    values_each = (len(predictions.labels) if predictions.probs is None else predictions.probs.size) / len(examples)
    most = max(_ALWAYS_ROWS, int(most_values / values_each))
    return np.sort(np.random.default_rng(0).permutation(examples)[:most])


def _held_out_scores(
    data: RepairData, names: list[str], folds: list[tuple[Rows, Rows]], relations: Relations
) -> dict[str, dict[str, np.ndarray]]:
    """For each candidate and measure: its value, and then its paired bootstrap draws."""
    examples = data.predictions.units
    units = relations.units[np.concatenate([examples[np.isin(examples, held)] for _, held in folds])]
    bootstrap, scores = Bootstrap(np.unique(units, return_inverse=True)[1]), {}
    for name in names:
        fit = data.candidates()[name].fit
        parts = [data.repaired(fit(others), held) for others, held in folds]
        labels, predicted, confidence = (
            np.concatenate([getattr(part, column) for part in parts])
            for column in ("labels", "predicted", "confidence")
        )
        bins = top_label_bins(Predictions(labels, predicted, confidence), bootstrap)
        scores[name] = {
            "ece": np.abs(bins.hits - bins.confidence).sum(1) / bins.total[:, 0],
            "top_label_brier": bootstrap.mean((confidence - (labels == predicted)) ** 2),
        }
        if data.predictions.probs is not None or isinstance(data, TokenScores):
            scores[name]["nll"] = bootstrap.mean(np.concatenate([part.nll for part in parts]))
    return scores


def _beats(
    challenger: dict[str, np.ndarray], leader: dict[str, np.ndarray], unrepaired: dict[str, np.ndarray] | None
) -> bool:
    """Up to the NLL of `unrepaired`, if that is given, a better confidence is worth a worse NLL."""
    gain = {measure: float(leader[measure][0] - challenger[measure][0]) for measure in leader}
    error = {measure: float(np.std((leader[measure] - challenger[measure])[1:])) + 1e-9 for measure in leader}
    if gain["ece"] < -2 * error["ece"] and gain["top_label_brier"] < 2 * error["top_label_brier"]:
        return False
    if "nll" in gain and gain["nll"] < -max(error["nll"], _AFFORDABLE_NLL):
        is_surer = all(gain[measure] > 2 * error[measure] for measure in ("ece", "top_label_brier"))
        return is_surer and unrepaired is not None and bool(challenger["nll"][0] < unrepaired["nll"][0])
    # ECE is far noisier than the two proper scores, and holding rows out does not charge it for overfitting.
    return any(gain[measure] > (2 if measure == "ece" else 1) * error[measure] for measure in gain)
