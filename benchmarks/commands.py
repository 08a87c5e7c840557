"""How long each command and Python call takes, start-up included, on a small and a large input.

python benchmarks/commands.py DATA

The rows are CLINC150's, and the model is MiniLM.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import hardware

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COMMANDS = {
    "classify-text": f"classify-text --model_name_or_path {MODEL} --train_file rows.csv --freeze_backbone "
    "--output_dir run",
    "calibrate": "calibrate run --validation_file new.csv --output_dir again",
    "report": "report run --max_error 0.1",
    "report, of a table": "report scores.csv --html page.html",
    "compare": "compare scores.csv scores.csv",
    "export": "export run model",
    "predict": "predict model new.csv --output out.csv",
    "check": "check model new.csv",
    "audit": "audit rows.csv new.csv",
}
CALLS = {
    "load and predict": "hf_calib.load('model').predict(pandas.read_csv('new.csv'))",
    "Calibrator": "t = pandas.read_csv('scores.csv'); hf_calib.Calibrator().fit(t.probability, t.label)",
    "report()": "hf_calib.report('scores.csv').metrics",
    "importing Transformers": "from transformers import AutoModelForSequenceClassification, BertModel",
}


def seconds_in(folder: str, *words: str) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 3):  # 3 is a verdict of `check`.
        sys.exit(done.stderr)
    return round(time.perf_counter() - start, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, draw, times = parser.parse_args().data / "clinc150", np.random.default_rng(0), {}
    for rows, classes, scores in ((300, 5, 1000), (6000, 150, 300_000)):
        with tempfile.TemporaryDirectory() as folder:
            for name, split in (("rows", "train"), ("new", "test")):
                table = pd.read_csv(data / f"{split}.csv").set_axis(["text", "label"], axis=1)
                table = table[table.label.isin(sorted({*table.label})[:classes])]
                table.sample(frac=1, random_state=0)[:rows].to_csv(Path(folder, f"{name}.csv"), index=False)
            chances = draw.random(scores)
            table = pd.DataFrame({"label": (draw.random(scores) < chances).astype(int), "probability": chances**2})
            table.to_csv(Path(folder, "scores.csv"), index=False)
            own = {name: seconds_in(folder, "-m", "hf_calib.cli", *line.split()) for name, line in COMMANDS.items()}
            own |= {name: seconds_in(folder, "-c", f"import hf_calib, pandas; {code}") for name, code in CALLS.items()}
            times[f"{rows:,} texts or {scores:,} scores"] = own
    print(hardware(), pd.DataFrame(times).to_markdown(), sep="\n")


if __name__ == "__main__":
    main()
