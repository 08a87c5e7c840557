"""A recipe that trains nothing. Its logits are a calibrated model's times `--learning_rate`, which is best at 1."""

import json
import sys
from pathlib import Path

import numpy as np

from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Temperature
from hf_calib.io.run_predictions import write_run_predictions
from hf_calib.metrics.predictions import Predictions
from hf_calib.tasks.options import RecipeOptions as Options  # noqa: F401


def defaults(options):
    return {}


def sample(split, seed):
    examples = np.random.default_rng(len(split))
    logits = 2 * examples.normal(size=(400, 3))
    labels = (logits + examples.gumbel(size=logits.shape)).argmax(1)
    return logits + np.random.default_rng(seed).normal(0, 0.1, logits.shape), labels


if __name__ == "__main__":
    flags = dict(word[2:].split("=", 1) for word in sys.argv[1:] if "=" in word)
    folder, scale = (
        Path(flags["output_dir"]),
        float(flags.get("learning_rate", 1)) * float(flags.get("weight_decay", 1)),
    )
    if "run_name" in flags and not Path(flags["run_name"]).exists():
        sys.exit("Error: its <b>file</b> is missing.")
    results = {"temperature": scale}
    if "head_temperature" in flags:
        results["head_temperature"] = float(flags["head_temperature"]) + int(flags["seed"])
    Record(calibration=Calibration(repair=Temperature(scale / 4))).save(folder)
    for split, prefix in (("validation", "eval"), ("test", "test")):
        logits, labels = sample(split, int(flags["seed"]))
        # The test data favours another setting, so that a choice made there would show.
        found = Predictions.from_logits(logits * scale / (2 if split == "test" else 1), labels)
        write_run_predictions(folder / f"{split}_predictions.parquet", found)
        results[f"{prefix}_nll"] = float(found.nll.mean())
    (folder / "all_results.json").write_text(json.dumps(results))
