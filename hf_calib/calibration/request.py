"""What a user can ask to have fitted after training. The recipes and the commands take these same flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_calib.errors import InputError
from hf_calib.io.flags import Flags, option

if TYPE_CHECKING:
    from hf_calib.calibration.thresholds import ThresholdRule

_USUAL_OUT_OF_SCOPE = 0.2


def check_repair_name(name: str) -> None:
    if name != "auto":
        from hf_calib.calibration.repairs import REPAIRS  # Only now, since SciPy takes a second to load.

        known = [method for method, kind in REPAIRS.items() if kind.variants()]
        if name not in known:
            raise InputError(f"There is no repair {name!r}. Choose from auto, {', '.join(known)}.")


@dataclass
class Request(Flags):
    """The repair, and the guarantees."""

    repair: str = option(
        "auto", "The repair to fit on validation data, such as temperature. auto tries each, and none."
    )
    max_error: float | None = option(None, "Promise that at most this share of the accepted answers is wrong.")
    grader: str | None = option(
        None, "What counts as a right text: exact, number, chrf, rouge_l, word_accuracy or module:function."
    )
    min_quality: float | None = option(None, "The least score that counts as right, for a grader that gives one.")
    correct_column: str | None = option(None, "Or the column with people's verdicts on the outputs: 1 or 0.")
    group_column: str | None = option(None, "Rows that agree in this column, such as a customer's, stay in one split.")
    out_of_scope_file: str | None = option(None, "Rows that belong to no class, which the promise must withstand.")
    out_of_scope_share: float | None = option(
        None, f"The most that their share may be; {_USUAL_OUT_OF_SCOPE} by default. 0 drops an earlier one."
    )
    coverage: float | None = option(None, "Give sets of classes that hold the true one for this share of rows.")
    set_score: str = option(
        "lac", "lac gives the smallest sets; aps and raps grow them on hard rows.", choices=("lac", "aps", "raps")
    )
    sets_by_class: bool = option(False, "Keep --coverage for each true class, not only overall.")
    confidence_level: float = option(0.95, "How sure a promise of an error, a recall or a precision is.")

    def __post_init__(self) -> None:
        check_repair_name(self.repair)
        for name, usual in (
            ("max_error", 0.02),
            ("coverage", 0.95),
            ("confidence_level", 0.95),
        ):
            value = getattr(self, name)
            if value is not None and not 0 < value < 1:
                raise InputError(f"--{name} is {value:g}, but must be a share between 0 and 1, such as {usual}.")
        if not 0 <= (self.out_of_scope_share or 0) < 1:
            raise InputError(
                f"--out_of_scope_share is {self.out_of_scope_share:g}, but must be a share below 1, such as 0.2."
            )
        if self.correct_column and (self.grader or self.min_quality is not None):
            raise InputError("--correct_column says what is right, so --grader and --min_quality cannot go with it.")
        if self.grader:
            from hf_calib.metrics.graders import Grader

            if (grader := Grader(self.grader, self.min_quality)).is_function:
                grader.function()  # So that a slip shows before any long work.
        if self.out_of_scope_file and not Path(self.out_of_scope_file).exists():
            raise InputError(f"No such file: {self.out_of_scope_file}. Check --out_of_scope_file.")
        if self.coverage is None and (self.sets_by_class or self.set_score != "lac"):
            raise InputError("--set_score and --sets_by_class do nothing without --coverage. Give that too.")

    @property
    def threshold_rule(self) -> "ThresholdRule | None":
        return None

    def check_one_answer_a_row(self, what: str) -> None:
        if self.coverage is not None:
            raise InputError(f"--coverage needs one class a row, not {what}. Use --max_error.")

    @property
    def names_grader(self) -> bool:
        return bool(self.grader or self.correct_column or self.min_quality is not None)

    @property
    def share_out_of_scope(self) -> float:
        return self.out_of_scope_share or _USUAL_OUT_OF_SCOPE

    @property
    def wants_guarantee(self) -> bool:
        return self.max_error is not None or self.coverage is not None


@dataclass
class ThresholdRequest(Request):
    """With the choice of a threshold, for two classes."""

    min_recall: float | None = option(None, "Two classes: choose a threshold for this recall.")
    min_precision: float | None = option(None, "Or for this precision.")
    costs: list[float] | None = option(None, "Or by the costs of a false positive and of a false negative.", nargs=2)
    guaranteed: bool = option(
        True, "Make --min_recall or --min_precision hold on new data, and not only on these rows."
    )

    @property
    def threshold_rule(self) -> "ThresholdRule | None":
        from hf_calib.calibration.thresholds import ThresholdRule

        costs: Any = tuple(self.costs) if self.costs else None
        rule = ThresholdRule(
            self.min_recall,
            self.min_precision,
            costs,
            self.confidence_level if self.guaranteed and (self.min_recall or self.min_precision) else None,
        )
        return None if rule == ThresholdRule() else rule
