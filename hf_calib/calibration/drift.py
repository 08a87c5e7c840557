"""Notice, without labels, that new answers are less sure than the validation data's, and allow for it."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import fisher_exact

from hf_calib.calibration.abstention import Abstention, RiskCurve

FEWEST_TO_JUDGE = 100
# Together these raise a false alarm on at most 1.5% of unchanged files.
_SURENESS_LEVEL, _REFUSAL_LEVEL = 0.01, 0.005
_ROUNDING = 1e-5  # By so much, a score may differ from one batch to another.


@dataclass
class Drift:
    """Counts new answers at the thresholds of the validation data's `curve`, so its memory is constant.

    As many rows of no class as a promise withstands, its `out_of_scope_share`, are no drift.
    """

    curve: RiskCurve
    out_of_scope_share: float | None = None
    answers: int = 0
    refused: int = 0
    _first_reached: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self._descending = -np.array(self.curve.thresholds)
        self._first_reached = np.zeros(len(self._descending) + 1, int)

    def add(self, score: float) -> None:
        """An answer that may never be accepted has a score of −inf."""
        self._first_reached[np.searchsorted(self._descending, -score - _ROUNDING)] += 1
        self.answers, self.refused = self.answers + 1, self.refused + (score == -np.inf)

    def _shares(self) -> tuple[np.ndarray, np.ndarray]:
        """That reach each threshold: of the validation answers, and of the new ones."""
        # Where scores lie close together, the folds' fits shift them by more than they spread. So either fit will do.
        old = np.minimum(np.array(self.curve.accepted) / self.curve.answers, self.curve.shipped_shares or 1.0)
        return old, self._first_reached.cumsum()[:-1] / self.answers

    def findings(self) -> list[str]:
        """What has clearly moved."""
        if not self.answers or not self.curve.thresholds:
            return []
        (old, new), curve, moved = self._shares(), self.curve, []
        refused, of_what = curve.refused, "the validation answers"
        if (share := self.out_of_scope_share) and curve.out_of_scope:
            foreign = np.array(curve.out_of_scope) / curve.out_of_scope_rows
            old = np.minimum(old, (1 - share) * old + share * foreign)
            refused, of_what = round(curve.answers * (1 - old[-1])), "the mix that the promise allows for"
        # The one-sided Kolmogorov–Smirnov test. The validation answers count for what they are worth.
        place, worth = int((old - new).argmax()), curve.answers * curve.independent[-1] / curve.accepted[-1]
        size = worth * self.answers / (worth + self.answers)
        if old[place] > new[place] and math.exp(-2 * size * (old - new)[place] ** 2) <= _SURENESS_LEVEL:
            moved.append(
                f"The model is less sure: {new[place]:.0%} of these answers reach {curve.thresholds[place]:.3g}, where "
                f"{old[place]:.0%} of {of_what} did."
            )
        table = [[self.refused, self.answers - self.refused], [refused, curve.answers - refused]]
        if fisher_exact(table, alternative="greater").pvalue <= _REFUSAL_LEVEL:
            moved.append(
                f"{self.refused / self.answers:.0%} of these answers can never be accepted, where "
                f"{refused / curve.answers:.0%} of {of_what} could not."
            )
        return moved

    def tightened(self, promise: Abstention) -> float | None:
        """The loosest threshold at which the error is estimated to be as promised. This is no guarantee.

        Rows of a new kind are seldom among the surer half. So that half tells how many rows are of the old kind, and
        whatever is accepted beyond their share counts as wrong.
        """
        assert promise.threshold is not None
        (old, new), thresholds = self._shares(), np.array(self.curve.thresholds)
        middle = min(int(np.searchsorted(old, 0.5)), len(old) - 1)
        familiar = np.minimum(new, min(1.0, new[middle] / max(old[middle], 1e-12)) * old)
        wrong = new - familiar + familiar * self.curve.error_bounds(1 - promise.confidence_level)
        fits = (thresholds >= promise.threshold) & (new > 0) & (wrong <= promise.max_error * new)
        return float(thresholds[fits].min()) if fits.any() else None
