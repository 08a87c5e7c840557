"""What a user can ask to have fitted after training. The recipes and the commands take these same flags."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hf_calib.errors import InputError
from hf_calib.io.flags import Flags, option

if TYPE_CHECKING:
    from hf_calib.calibration.thresholds import ThresholdRule

NEEDS_MIN_QUALITY = (
    "For generated text, and only for that, --max_error needs --min_quality: the score, from 0 to 100, below which an "
    "output counts as wrong. That is chrF for a translation, ROUGE-L for a summary, and word accuracy for a transcript."
)


def check_repair_name(name: str) -> None:
    if name != "auto":
        from hf_calib.calibration.repairs.base import REPAIRS  # Only now, since SciPy takes a second to load.

        known = [method for method, kind in REPAIRS.items() if kind.variants()]
        if name not in known:
            raise InputError(f"There is no repair {name!r}. Choose from auto, {', '.join(known)}.")


@dataclass
class Request(Flags):
    """The repair, and the guarantees."""

    repair: str = option(
        "auto", "The repair to fit on validation data, such as temperature. auto tries each, and none."
    )
    max_error: float | None = option(None, "Find the confidence above which at most this share of answers is wrong.")
    min_quality: float | None = option(
        None, "With --max_error, for generated text: an output is wrong if its quality, from 0 to 100, is below this."
    )
    coverage: float | None = option(None, "Give sets of classes that hold the true one for this share of rows.")
    set_score: str = option(
        "lac", "lac gives the smallest sets; aps and raps grow them on hard rows.", choices=("lac", "aps", "raps")
    )
    sets_by_class: bool = option(False, "Keep --coverage for each true class, not only overall.")
    confidence_level: float = option(0.95, "How sure the promise of --max_error or --guaranteed is.")

    def __post_init__(self) -> None:
        check_repair_name(self.repair)
        for name, usual in (("max_error", 0.02), ("coverage", 0.95), ("confidence_level", 0.95)):
            value = getattr(self, name)
            if value is not None and not 0 < value < 1:
                raise InputError(f"--{name} is {value:g}, but must be a share between 0 and 1, such as {usual}.")
        if self.min_quality is not None and self.max_error is None:
            raise InputError("--min_quality says what counts as an error, so it goes with --max_error.")
        if self.coverage is None and (self.sets_by_class or self.set_score != "lac"):
            raise InputError("--set_score and --sets_by_class do nothing without --coverage. Give that too.")

    @property
    def threshold_rule(self) -> "ThresholdRule | None":
        return None

    def check_one_answer_a_row(self, what: str) -> None:
        if self.wants_guarantee or getattr(self, "guaranteed", False):
            raise InputError(
                f"--max_error, --coverage and --guaranteed need one answer a row, not {what}. Leave them out."
            )

    @property
    def wants_guarantee(self) -> bool:
        return self.max_error is not None or self.coverage is not None


@dataclass
class ThresholdRequest(Request):
    """With the choice of a threshold, for two classes."""

    min_recall: float | None = option(None, "Two classes: choose the threshold for this recall, not for the best F1.")
    min_precision: float | None = option(None, "Or for this precision.")
    costs: list[float] | None = option(None, "Or by the costs of a false positive and of a false negative.", nargs=2)
    guaranteed: bool = option(False, "Make --min_recall or --min_precision hold on new data, at --confidence_level.")

    @property
    def threshold_rule(self) -> "ThresholdRule | None":
        from hf_calib.calibration.thresholds import ThresholdRule

        costs: Any = tuple(self.costs) if self.costs else None
        rule = ThresholdRule(
            self.min_recall, self.min_precision, costs, self.confidence_level if self.guaranteed else None
        )
        return None if rule == ThresholdRule() else rule
