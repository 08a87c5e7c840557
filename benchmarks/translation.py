"""The translator's targets, on Multi30k: a new model under default flags, R-Drop's cost, paragraphs and placeholders.

    python benchmarks/translation.py MULTI30K_FOLDER [--only PART ...] [--rows N]

`scratch` takes minutes on a GPU and many hours on two cores; `--rows` shortens it.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import send_to_device
from measuring import DEVICE, hardware, now, peak_extra_mib
from sacrebleu import CHRF
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, TrainerCallback

import hf_calib
from hf_calib import CalibArguments, CalibTrainer

PARTS = ("scratch", "fine_tuning", "rdrop", "documents")
MODEL = "google-t5/t5-small"
SHORT = "--num_train_epochs 10 --max_tokens_per_batch 2048 --learning_rate 1e-3 --adam_beta2 0.999"
MARKUP = (
    "{name}",
    "%s",
    "{0}",
    "%(user)s",
    "{{count}}",
    "<b>#</b>",
    '<a href="/x">#</a>',
    "<i>#</i>",
    "#<br/>",
    "${who}",
)


def command(*words: object) -> str:
    return subprocess.run(
        [sys.executable, "-m", "hf_calib.cli", *map(str, words)], check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def translate(data: Path, folder: Path, flags: str) -> None:
    names = {"train": "train", "validation": "val", "test": "test2016"}
    files = [f"--{split}_file={data / name}" for split, name in names.items()]
    command("translate", *files, "--output_dir", folder, *flags.split())


def compare(data: Path, folder: Path, arms: dict[str, str]) -> None:
    for name, flags in arms.items():
        translate(data, run := folder / name, flags)
        results, report = (
            json.loads((run / "all_results.json").read_text()),
            json.loads(command("report", run, "--json")),
        )
        figures = {key: results.get(key) for key in ("eval_bleu", "eval_nll", "test_bleu", "test_nll", "train_runtime")}
        shipped = report["repair"]
        repaired = {"repaired_ece": shipped["metrics"]["ece"]["value"], "noise": shipped["ece_of_a_perfect_model"]}
        print(name, json.dumps(figures | repaired), flush=True)


def cost_of_rdrop(data: Path, folder: Path) -> None:
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(MODEL).to(DEVICE), AutoTokenizer.from_pretrained(MODEL)
    pairs = zip(*(lines(data, f"train.{side}")[:32] for side in ("en", "de")), strict=True)
    rows = [tokenizer(source, text_target=target) for source, target in pairs]
    settings = {"max_steps": 3, "per_device_train_batch_size": 32, "save_strategy": "no", "disable_tqdm": True}
    trainers, seconds = {}, {0: [], 2.5: []}

    class Timer(TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            self.start = now()

        def on_step_end(self, args: CalibArguments, *others: object, **kwargs: object) -> None:
            seconds[args.rdrop_weight].append(now() - self.start)

    for weight in [*seconds] * 3:
        args = CalibArguments(folder, label_smoothing_factor=0.1, rdrop_weight=weight, **settings)
        trainers[weight] = CalibTrainer(model, args, None, rows, processing_class=tokenizer, callbacks=[Timer()])
        trainers[weight].train()
    print(f"a step with R-Drop takes {np.median(seconds[2.5]) / np.median(seconds[0]):.2f} times a plain one")
    # Without the layers, whose activations double as the rows do, nearly all memory is the loss's.
    model.encoder.block, model.decoder.block = torch.nn.ModuleList(), torch.nn.ModuleList()
    for weight, trainer in trainers.items():
        peak = peak_extra_mib(partial(backward, trainer, send_to_device(trainer.data_collator(rows), DEVICE)))
        print(f"the head and the loss hold {peak:.0f} MiB at a weight of {weight}")


def backward(trainer: CalibTrainer, batch: dict[str, torch.Tensor]) -> None:
    trainer.compute_loss(trainer.model.train(), dict(batch)).backward()


def lines(data: Path, name: str) -> list[str]:
    return (data / name).read_text("utf-8").splitlines()


def documents(data: Path, folder: Path) -> None:
    """A sentence is there if the paragraph has half of the runs of letters that the model writes for it alone."""
    for side in ("en", "de"):
        joined = map(" ".join, np.reshape(lines(data, f"val.{side}")[:600], (150, 4)))
        (folder / f"val.{side}").write_text("\n".join(joined), "utf-8")
    flags = f"--model_name_or_path {MODEL} --do_train false --num_beams 1 --max_error 0.3"
    command("translate", "--validation_file", folder / "val", "--output_dir", folder / "run", *flags.split())
    predictor, captions = hf_calib.load(folder / "run"), lines(data, "test2016.en")
    paragraphs = np.reshape(captions[:800], (200, 4)).tolist()
    alone = np.reshape([row["prediction"] for row in predictor.predict(captions[:800])], (200, 4)).tolist()
    rows = predictor.predict([" ".join(own) for own in paragraphs])
    lacks = [
        any(CHRF(beta=100).sentence_score(row["prediction"], [each]).score < 50 for each in own)
        for row, own in zip(rows, alone, strict=True)
    ]
    accepted = np.array([row["accepted"] for row in rows])
    print(f"200 paragraphs: {sum(lacks)} lack a sentence; of {accepted.sum()} accepted, {(accepted & lacks).sum()} do")

    draw, strings = np.random.default_rng(0), []
    for number, caption in enumerate(captions[800:900]):
        words = caption.split()
        place = draw.integers(1, len(words) - 1)
        words[place] = MARKUP[number % len(MARKUP)].replace("#", words[place])
        strings.append(" ".join(words))
    kept = [
        all(part in row["prediction"] for part in re.findall(r"<[^>]*>|[$%{]\S*", text))
        for text, row in zip(strings, predictor.predict(strings), strict=True)
    ]
    print(f"100 strings with a placeholder or a tag: {sum(kept)} come back with it")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", type=int, default=29_000)
    flags = parser.parse_args()
    print(hardware())
    rows = f"--max_train_samples {flags.rows}"
    with tempfile.TemporaryDirectory() as name:
        folder, new, tuned = (
            Path(name),
            f"{rows} --from_scratch",
            f"{rows} --model_name_or_path {MODEL} --do_predict false --num_beams 1",
        )
        if "scratch" in flags.only:
            compare(flags.data, folder, {"default": new, "10 epochs without R-Drop": f"{new} {SHORT}"})
        if "fine_tuning" in flags.only:
            compare(flags.data, folder, {"fine-tuned": tuned, "fine-tuned with R-Drop": f"{tuned} --rdrop_weight 2.5"})
        if "rdrop" in flags.only:
            cost_of_rdrop(flags.data, folder)
        if "documents" in flags.only:
            documents(flags.data, folder)


if __name__ == "__main__":
    main()
