"""Short ways into the library, for tests that have predictions and no run."""

from pathlib import Path

import numpy as np

from hf_calib.calibration.record import Calibration
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.texts import TEXT_METRICS
from hf_calib.reporting.results import Results
from hf_calib.run.fitting import fit
from hf_calib.tasks import task_of_predictions


def calibration_for(request, validation, stored=None):
    results = Results(Path(), predictions={"validation": validation}, calibration=stored or Calibration())
    return fit(task_of_predictions(validation), results, request)


def text_estimates(measures, outputs, references, language=""):
    rows = np.zeros(len(outputs), int)
    texts = {"prediction": outputs, "reference": references}
    return measures(Predictions(rows, rows, rows, texts=texts, about={"target_language": language})).compute(
        TEXT_METRICS
    )
