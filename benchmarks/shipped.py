"""Train with the recipes' defaults, export, and measure the result with stock Transformers alone.

    python benchmarks/shipped.py DATA_DIR [CASE ...] [--runs runs/shipped]

A run that is finished is kept. Nothing is chosen on the test data, which only the last step reads. On 2 CPU cores all
cases take about two hours.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from sacrebleu import BLEU

from hf_calib.metrics.comparison import difference
from hf_calib.metrics.intervals import Bootstrap, Estimate
from hf_calib.metrics.predictions import Predictions
from hf_calib.metrics.texts import TranslationMeasures
from hf_calib.reporting.tables import text_table

SMALL = "--from_scratch --vocab_size 2000 --hidden_size 96 --num_layers 2 --dropout 0 --max_tokens_per_batch 1024"
# The recipe's own translations are not used here, so they are cut short.
PAIRS = "translate --train_file {data}/multi30k/train --validation_file {data}/multi30k/val --generation_max_length 2"
CASES = {
    "t5": (f"{PAIRS} --max_train_samples 2000", (0, 0.05, 0.1)),
    "multi30k": (f"{PAIRS} {SMALL} --max_train_samples 6000 --num_train_epochs 16", (0.1,)),
    "wikitext2": (
        "language-model --train_file {data}/wikitext2/train.txt --validation_file {data}/wikitext2/valid.txt "
        f"{SMALL} --max_train_samples 2000 --max_eval_samples 300 --block_size 64 --stride 64 --learning_rate 3e-3",
        (0.05, 0.1),
    ),
    "banking77": ("classify-text --train_file {data}/banking77/train.csv", ()),
}
QUIET = "--eval_strategy no --save_strategy no --disable_tqdm"
BATCH, BLOCK = 32, 64


def command(words: str) -> None:
    subprocess.run([sys.executable, "-m", "hf_calib.cli", *words.split()], check=True, stdout=sys.stderr)


def models_of(case: str, data: Path, runs: Path) -> dict[str, Path]:
    flags, fixed = CASES[case]
    arms = {
        f"fixed-{each}": f"--label_smoothing_factor {each} --smoothing_prior unigram --do_eval false" for each in fixed
    }
    arms["steered"] = ""
    for name, more in arms.items():
        if not (runs / name / "all_results.json").exists():
            command(f"{flags.format(data=data)} {QUIET} {more} --output_dir {runs / name} --overwrite_output_dir")
    if not (runs / "exported").exists():
        command(f"export {runs / 'steered'} {runs / 'exported'}")
    return {name: runs / name for name in (*arms, "exported")}


def lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def test_batches(case: str, data: Path, model: Any, tokenizer: Any) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
    if case == "wikitext2":
        tokens = torch.tensor(tokenizer((data / "wikitext2/test.txt").read_text("utf-8"), verbose=False).input_ids)
        for blocks in tokens.unfold(0, BLOCK, BLOCK - 1).split(BATCH):
            yield {"input_ids": blocks[:, :-1]}, blocks[:, 1:]
    elif case == "banking77":
        rows = pd.read_csv(data / "banking77/test.csv").sort_values("text", key=lambda texts: texts.str.len())
        for start in range(0, len(rows), BATCH):
            part = rows[start : start + BATCH]
            labels = torch.tensor([model.config.label2id[name] for name in part.category])
            yield tokenizer(list(part.text), padding=True, return_tensors="pt"), labels
    else:
        pairs, prefix = test_pairs(data), "translate English to German: " * (case == "t5")
        for start in range(0, len(pairs), BATCH):
            sources, targets = zip(*pairs[start : start + BATCH], strict=True)
            batch = tokenizer(
                [prefix + text for text in sources], text_target=targets, padding=True, return_tensors="pt"
            )
            batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
            yield batch, batch["labels"]


def test_pairs(data: Path) -> list[tuple[str, str]]:
    pairs = zip(lines(data / "multi30k/test2016.en"), lines(data / "multi30k/test2016.de"), strict=True)
    return sorted(pairs, key=lambda pair: len(pair[0]))


@torch.no_grad()
def measured(case: str, data: Path, folder: Path, translates: bool) -> dict[str, Any]:
    architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(folder)
    tokenizer, parts, translations = transformers.AutoTokenizer.from_pretrained(folder), [], []
    for batch, labels in test_batches(case, data, model, tokenizer):
        log_probs, labels = model(**batch).logits[labels != -100].log_softmax(-1), labels[labels != -100]
        best = log_probs.max(-1)
        parts.append(torch.stack([best.values.exp(), best.indices == labels, -log_probs[range(len(labels)), labels]]))
        if translates:
            # Every second sentence, since beam search takes most of the time.
            tokens = model.generate(
                batch["input_ids"][::2], attention_mask=batch["attention_mask"][::2], num_beams=4, max_length=80
            )
            translations += tokenizer.batch_decode(tokens, skip_special_tokens=True)
    confidence, right, nll = torch.cat(parts, dim=1).double().numpy()
    gaps = np.bincount(np.ceil(15 * confidence).astype(int), confidence - right)
    figures = {"ECE": np.abs(gaps).sum() / len(right), "perplexity": np.exp(nll.mean()), "accuracy": right.mean()}
    return figures | {"confidence": confidence.mean(), "translations": translations}


def bleu_line(results: dict[str, dict[str, Any]], references: list[str]) -> str:
    translated = {name: result["translations"] for name, result in results.items() if result["translations"]}
    scores = {name: BLEU().corpus_score(texts, [references]).score for name, texts in translated.items()}
    best, bootstrap = (
        max((name for name in scores if name != "exported"), key=scores.__getitem__),
        Bootstrap(np.arange(len(references))),
    )

    def bleu(name: str) -> Estimate:
        rows, texts = np.zeros(len(references), int), {"prediction": translated[name], "reference": references}
        return TranslationMeasures(Predictions(rows, rows, rows, texts=texts), bootstrap).compute(["bleu"])["bleu"]

    exported, rival = bleu("exported"), bleu(best)
    paired = difference(exported, rival, 1)
    listed = ", ".join(f"{name} {score:.2f}" for name, score in scores.items())
    return f"BLEU: {listed}. Exported less {best}: {paired.difference:.2f} ({paired.low:.2f} to {paired.high:.2f})."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--runs", type=Path, default=Path("runs/shipped"))
    flags = parser.parse_args()
    for case in flags.cases:
        results = {}
        for name, folder in models_of(case, flags.data, flags.runs / case).items():
            kept = folder.with_name(f"{name}.json")
            if not kept.exists():
                kept.write_text(json.dumps(measured(case, flags.data, folder, case == "t5" and name != "steered")))
            results[name] = json.loads(kept.read_text())
        names = ("ECE", "perplexity", "accuracy", "confidence")
        print(
            text_table(
                [[case, *names], *([arm, *(f"{each[name]:.4f}" for name in names)] for arm, each in results.items())]
            )
        )
        if case == "t5":
            print(bleu_line(results, [target for _, target in test_pairs(flags.data)[::2]]))
        print(flush=True)


if __name__ == "__main__":
    main()
