"""How true `p_correct` is on test data, for each kind of answer, with default flags.

    python benchmarks/answers.py DATA [translation speech chat entities labels]
    python benchmarks/answers.py DATA smoothing [--train_rows 2000] [--rows 500]

`smoothing` trains translators at three values of ε, and compares their answers with paired intervals.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import hf_calib
from hf_calib.calibration.abstention import RiskCurve
from hf_calib.calibration.request import Request
from hf_calib.calibration.results import Results
from hf_calib.cli import main as hf_calib_command
from hf_calib.metrics.comparison import difference
from hf_calib.metrics.intervals import Bootstrap, Estimate
from hf_calib.metrics.names import in_words
from hf_calib.reporting.analysis import analyse
from hf_calib.runs.fitting import fit
from hf_calib.tasks.registry import task_of_results

MAX_ERROR, SPLITS = 0.2, ("validation", "test")
ARMS = {"0": "--label_smoothing_factor 0", "0.1": "--label_smoothing_factor 0.1", "steered": ""}


def command(words: str) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        hf_calib_command(words.split())


def write_sums() -> None:
    """Sums of two numbers below 40, each asked once."""
    pairs = np.random.default_rng(0).permutation([(first, second) for first in range(40) for second in range(40)])
    for split, rows in (("validation", pairs[:200]), ("test", pairs[200:400])):
        turns = (
            (f"What is {first} + {second}? Answer with one number.", str(first + second)) for first, second in rows
        )
        chats = ([{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in turns)
        Path(f"{split}.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def commands(data: Path, rows: int) -> dict[str, str]:
    def files(folder: str, suffix: str, *splits: str) -> str:
        return " ".join(f"--{split}_file {data / folder / split}.{suffix}" for split in (*splits, "validation", "test"))

    return {
        "translation": f"calibrate google-t5/t5-small --validation_file {data}/multi30k/val --test_file "
        f"{data}/multi30k/test2016 --max_eval_samples {rows} --max_predict_samples {rows}",
        "speech": f"calibrate openai/whisper-tiny {files('spoken_digits', 'parquet')}",
        "chat": "calibrate HuggingFaceTB/SmolLM2-135M-Instruct --validation_file validation.jsonl --test_file "
        "test.jsonl",
        "entities": f"tag-tokens {files('wnut17', 'conll', 'train')} --num_train_epochs 1",
    }


def show(name: str, report: dict) -> None:
    for level in (level for level in ("answers", "words", "sentences") if level in report):
        figures = ", ".join(
            f"{metric} {each['value']:.3f}"
            for metric, each in report[level]["metrics"].items()
            if each["value"] is not None
        )
        print(
            f"{name}, {report[level]['count']:,} {level}: {figures}, "
            f"noise {report[level]['ece_of_a_perfect_model']:.3f}"
        )
    if "entity_f1" in report["metrics"]:
        print(
            {metric: round(report["repair"]["metrics"][metric]["value"], 3) for metric in ("entity_f1", "entity_ece")}
        )
    sys.stdout.flush()


def zero_shot_labels(data: Path) -> None:
    arrays, scores = np.load(data / "logits" / "agnews_gpt2_zeroshot.npz"), []
    for seed in range(20):
        few, rest = np.split(np.random.default_rng(seed).permutation(len(arrays["labels"])), [100])
        calibrator = hf_calib.Calibrator().fit(logits=arrays["logits"][few], labels=arrays["labels"][few])
        scores.append((calibrator.predict(logits=arrays["logits"][rest]) == arrays["labels"][rest]).mean())
    print(
        f"AG News from 100 rows: accuracy {np.mean(scores):.3f}, and {min(scores):.3f} in the worst of 20 draws",
        flush=True,
    )


def smoothing(data: Path, name: str, start: str, flags: argparse.Namespace) -> None:
    splits = (
        f"--train_file {data}/multi30k/train --validation_file {data}/multi30k/val --test_file {data}/multi30k/test2016"
    )
    limits = f"--max_eval_samples {flags.rows} --max_predict_samples {flags.rows} --num_beams 1 --eval_strategy no"
    runs = {arm: Path(f"{name}_{arm}") for arm in ARMS}
    for arm, run in runs.items():
        if not (run / "report.html").exists():
            command(f"translate {splits} {limits} {start} {ARMS[arm]} --output_dir {run}")
    of_arms = {arm: answer_figures(run) for arm, run in runs.items()}
    for split in SPLITS:
        figures = {arm: each[split] for arm, each in of_arms.items()}
        for arm, metrics in figures.items():
            changes = {metric: difference(each, figures["0"][metric], 1) for metric, each in metrics.items()}
            cells = (
                f"{metric} {each.a:.3f}, change {in_words(Estimate(each.difference, each.low, each.high), '+.3f')}"
                for metric, each in changes.items()
            )
            print(f"{name}, ε {arm}, {split}: {'; '.join(cells)}", flush=True)


def answer_figures(run: Path) -> dict[str, dict[str, Estimate]]:
    """Of each split, with `p_correct` fitted on the validation outputs."""
    results = Results.load(run)
    task = task_of_results(results)
    results = replace(results, calibration=results.calibration.without_promises())
    results = replace(results, calibration=fit(task, results, Request(max_error=MAX_ERROR)))
    analyses = {
        split: analyse(task.outputs, replace(results, predictions={split: results.predictions[split]}))
        for split in SPLITS
    }
    return {
        split: {name: analysis.judged["answers"].metrics[name] for name in ("accuracy", "brier")}
        | {"accepted": accepted_share(analyses["validation"].abstention, analysis.abstention, seed)}
        for seed, (split, analysis) in enumerate(analyses.items())
    }


def accepted_share(validation: Any, measured: Any, seed: int) -> Estimate:
    """The promise's own share, with the spread of draws that each set a threshold, since most noise is in that."""
    fitting_draws = Bootstrap(np.arange(len(validation.wrong))).unit_repeats(1000)
    measuring_draws = Bootstrap(np.arange(len(measured.wrong)), seed).unit_repeats(1000)
    shares = []
    for fitting, measuring in zip(fitting_draws, measuring_draws, strict=True):
        curve = RiskCurve.of(validation.confidence.repeat(fitting), validation.wrong.repeat(fitting))
        place = curve.loosest(MAX_ERROR, 0.05)
        shares.append(
            0 if place is None else np.average(measured.confidence >= curve.thresholds[place], weights=measuring)
        )
    return Estimate.from_draws(np.array(shares) - shares[0] + measured.accepted.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="*", default=["translation", "speech", "chat", "entities", "labels"])
    parser.add_argument("--train_rows", type=int, default=2000)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--output_dir", type=Path, help="keep the runs here")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(flags.output_dir or folder):
        write_sums()
        for part in flags.parts:
            if part == "labels":
                zero_shot_labels(flags.data)
            elif part == "smoothing":
                smoothing(
                    flags.data, "fine_tuned", f"--max_train_samples {flags.train_rows} --num_train_epochs 1", flags
                )
                smoothing(
                    flags.data,
                    "from_scratch",
                    "--from_scratch --hidden_size 128 --num_layers 2 --vocab_size 4000 --num_train_epochs 2",
                    flags,
                )
            else:
                command(f"{commands(flags.data, flags.rows)[part]} --output_dir {part} --overwrite_output_dir")
                show(part, hf_calib.report(part).as_json())


if __name__ == "__main__":
    main()
