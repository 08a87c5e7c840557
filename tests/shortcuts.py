"""Short ways into the library, for tests that have predictions and no run."""

from pathlib import Path

import numpy as np
import pytest

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.results import Results
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.texts import TEXT_METRICS
from hf_calib.runs.fitting import fit
from hf_calib.tasks.registry import task_of_predictions


def calibration_for(request, validation, stored=None):
    results = Results(Path(), predictions={"validation": validation}, calibration=stored or Calibration())
    return fit(task_of_predictions(validation), results, request)


def text_estimates(measures, outputs, references, language=""):
    rows = np.zeros(len(outputs), int)
    texts = {"prediction": outputs, "reference": references}
    return measures(Predictions(rows, rows, rows, texts=texts, about={"target_language": language})).compute(
        TEXT_METRICS
    )


def slow_but_for(cases, *quick):
    """A matrix over the tasks, of which only some run in `make test`."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
