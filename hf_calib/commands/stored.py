"""The predictions and the record that a command works from: a run's, or those of bare files."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

from hf_calib.calibration.fitting import ASK_THE_RECIPE, Fitted, without_data
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.request import Request
from hf_calib.data.prediction_files import read_predictions, run_file
from hf_calib.data.reading import PredictionFormat
from hf_calib.errors import InputError
from hf_calib.metrics.predictions import Predictions
from hf_calib.reporting.analysis import fitted_to
from hf_calib.storage.outputs import check_page

_MOST_BINS = 1000


@dataclass(frozen=True)
class Stored:
    """`calibration` is what the run has fitted already, as far as it applies to this validation data."""

    record: Record | None
    calibration: Calibration | None
    validation: Predictions | None
    reserved: Predictions | None

    @classmethod
    def of(
        cls,
        path: Path,
        form: PredictionFormat | None = None,
        validation: Path | None = None,
        validation_labels: str | None = None,
    ) -> "Stored":
        form, record = form or PredictionFormat(), Record.find(path)
        calibration, reserved = record.calibration if record else None, None
        if calibration and (validation is not None or form.positive_label):
            # The thresholds are chosen again, and so is a repair that is not in the weights.
            held = calibration.repair if calibration.folded else None
            calibration = Calibration(repair=held, folded=calibration.folded, threshold_rule=calibration.threshold_rule)
        if validation is None:
            validation, reserved = run_file(path, "validation"), run_file(path, "reserved")
        elif validation.is_dir():
            validation = validation / "validation_predictions.parquet"
        return cls(
            record,
            calibration,
            read_predictions(validation, replace(form, labels=validation_labels)) if validation else None,
            read_predictions(reserved, form) if reserved else None,
        )

    def fitted(self, request: Request) -> Fitted:
        """What the request asks for, on top of what is stored."""
        if self.validation is None:
            if request.wants_guarantee or request.repair not in ("auto", "none"):
                raise InputError(
                    "A repair or a guarantee is fitted on a run's validation predictions, and this one has none "
                    "here. Give the folder that training wrote."
                )
            return Fitted(without_data(self.calibration or Calibration(), request))
        fitted = fitted_to(self.validation, self.validation, request, self.reserved, self.calibration)
        return replace(fitted, notes=fitted.notes[1:] + self.caveats(request))

    def caveats(self, request: Request) -> list[str]:
        rule = request.threshold_rule
        promises = request.wants_guarantee or (rule is not None and rule.guaranteed_at)
        if (
            promises
            and self.reserved is None
            and self.record
            and self.record.task.get("checkpoint_picked_on_validation")
        ):
            return [
                "The validation rows also picked the checkpoint, so the guarantees are not exact. For exact ones, "
                f"{ASK_THE_RECIPE}."
            ]
        return []


def check_measuring_flags(flags: Namespace, *inputs: Path | None) -> None:
    if not 1 <= flags.bins <= _MOST_BINS or flags.seed < 0:
        raise InputError(f"--bins must lie between 1 and {_MOST_BINS}, and --seed must not be negative.")
    check_page(flags.html, inputs)
