"""Commands that follow the manual, one for each task. A release's own code ran them to make `fixtures/release_3`.

To pin a release, run `python -m tests.released.programs FOLDER` with that release installed.
"""

import contextlib
import io
import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from hf_calib.cli import main
from tests import tiny

QUICK = "--use_cpu --disable_tqdm --learning_rate 0.02 --max_steps 30 --eval_strategy no --save_strategy no"
TEXTS = f"classify-text --model_name_or_path bert {QUICK}"
GENERATING = "--source_prefix= --num_beams 1 --generation_max_length 8"


def files(name):
    return " ".join(f"--{split}_file data/{split}_{name}" for split in ("train", "validation", "test"))


# For each run: its recipe, and the file that it then predicts.
RUNS = {
    "classes": (
        f"{TEXTS} {files('tickets.csv')} --max_error 0.45 --coverage 0.8 --save_strategy steps --save_steps 20",
        "tickets.csv",
    ),
    "binary": (f"{TEXTS} {files('tickets.csv')} --label_column urgent --repair platt", "tickets.csv"),
    "labels": (f"{TEXTS} {files('tickets.csv')} --label_column topics --multi_label --repair vector", "tickets.csv"),
    "tags": (f"tag-tokens --model_name_or_path bert {QUICK} {files('words.conll')} --repair vector", "words.conll"),
    "translation": (
        f"translate --model_name_or_path t5 {QUICK} {files('pairs.csv')} {GENERATING} --max_error 0.9 --min_quality 5",
        "pairs.csv",
    ),
    "completion": (
        f"language-model --model_name_or_path gpt2 {QUICK} {files('pairs.csv')} --prompt_column en "
        "--completion_column de --block_size 16",
        "pairs.csv",
    ),
    "choices": (
        "multiple-choice --model_name_or_path gpt2 --use_cpu --disable_tqdm --repair temperature "
        "--validation_file data/validation_questions.csv --test_file data/test_questions.csv",
        "questions.csv",
    ),
    "images": (
        f"classify-images {QUICK} {files('photos')} --hidden_size 8 --num_layers 1 --max_diagnostic_samples 8",
        "photos",
    ),
}
EXPORTED = ("classes", "translation")
QUERIES = (
    *(f"report {run}" for run in RUNS),
    "report classes --by team --no_store",
    "compare classes classes --repaired",
    "audit data/train_tickets.csv data/test_tickets.csv",
)


def write_inputs():
    """Made-up data and tiny models, into the current folder."""
    draw = random.Random(0)
    Path("data").mkdir()
    for split, count in (("train", 120), ("validation", 160), ("test", 24)):
        rows = [[draw.choice("abcdef"), *draw.choices("klmnop", k=draw.randint(2, 4))] for _ in range(count)]
        teams = [row[0] if row[0] < "d" else draw.choice("abc") for row in rows]
        tables = {
            "tickets.csv": ["text,label,urgent,topics,team"]
            + [
                f"{' '.join(row)},team_{team},{'yes' if team == 'a' else 'no'},{team}{';k' * ('k' in row)},{row[1]}"
                for row, team in zip(rows, teams, strict=True)
            ],
            "pairs.csv": ["en,de"] + [f"{' '.join(row)},{' '.join(row[:2])}" for row in rows],
            "questions.csv": ["question,A,B,C,answer"]
            + [f"{' '.join(row)},a,b,c,{team.upper()}" for row, team in zip(rows, teams, strict=True)],
            "words.conll": ["".join(f"{word} {'B-PER' if word in 'abk' else 'O'}\n" for word in row) for row in rows],
        }
        for name, lines in tables.items():
            Path("data", f"{split}_{name}").write_text("\n".join(lines) + "\n")
        for number in range(24):
            folder = Path("data", f"{split}_photos", f"class{number % 3}")
            folder.mkdir(parents=True, exist_ok=True)
            noise = np.random.default_rng([count, number]).integers(150, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(noise + 40 * (number % 3)).save(folder / f"{number}.png")
    for family in ("bert", "t5", "gpt2"):
        for part in (tiny.model(family), tiny.tokenizer()):
            part.save_pretrained(family)


def output_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(command.split())
    return printed.getvalue()


def predictions_of(model, run, output):
    output_of(f"predict {model} data/test_{RUNS[run][1]} --output {output}")
    return [json.loads(line) for line in Path(output).read_text().splitlines()]


def record():
    write_inputs()
    outputs = {}
    for run, (command, _) in RUNS.items():
        output_of(f"{command} --output_dir {run}")
        outputs[f"predict {run}"] = predictions_of(run, run, f"data/{run}.jsonl")
    for run in EXPORTED:
        output_of(f"export {run} {run}_export")
        outputs[f"predict {run}_export"] = predictions_of(f"{run}_export", run, f"data/{run}_export.jsonl")
    outputs |= {query: json.loads(output_of(f"{query} --json")) for query in QUERIES}
    store(outputs, ["data", "bert", "t5", "gpt2", "classes/checkpoint-30"])


def store(outputs, unwanted_folders):
    Path("outputs.json").write_text(json.dumps(outputs) + "\n")
    for made in unwanted_folders:
        shutil.rmtree(made)
    # Pages and pictures are large, and one run's stand for all.
    for path in [*Path().glob("*/report.html"), *Path().glob("*/reliability.png")]:
        if path.parent.name != "classes":
            path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        record()
