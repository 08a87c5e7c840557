"""The recipes that `test_sharding.py` runs on one process and, through this script, on two that pass for GPUs."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import peft
import torch
from accelerate import DistributedType, PartialState
from PIL import Image

from hf_calib.cli import main
from tests import tiny
from tests.conftest import write_corpus

RANKS = int(os.environ.get("WORLD_SIZE", 1))
COMMON = (
    "--disable_tqdm --adam_epsilon 1 --learning_rate 0.1 --warmup_steps 0 --max_steps 4 --save_strategy steps "
    "--save_steps 2 --save_total_limit 9 --eval_strategy steps --eval_steps 2 --per_device_train_batch_size 3 "
    "--per_device_eval_batch_size 4 --label_smoothing_factor 0.1 --smoothing_prior unigram --max_tokens_per_batch 0 "
    "--repair temperature"
)
RECIPES = {
    "t5": "translate --train_file {0}/train --validation_file {0}/val --test_file {0}/test --num_beams 1 "
    "--generation_max_length 4",
    "llama": "language-model --train_file {0}/train.en --validation_file {0}/val.en --test_file {0}/test.en "
    "--block_size 12",
    "vit": "classify-images --train_file {0}/images --validation_file {0}/images --test_file {0}/images "
    "--max_diagnostic_samples 4",
}
# A new head, from the probe. Each step has the same rows in one batch as in two, and so the same statistics.
RECIPES["temperature"] = RECIPES["vit"].replace("classify-images", "vit") + " --head_temperature auto"
RECIPES["adapted"] = RECIPES["temperature"] + " --use_lora"
RECIPES["kept"] = RECIPES["temperature"]
RECIPES["vit"] += " --corruptions_dir {0}/corrupted"
RECIPES |= {"bart": RECIPES["t5"], "marian": RECIPES["t5"], "bert": RECIPES["llama"]}


def write_data(folder):
    write_corpus(folder)
    for family in RECIPES:
        classes = {"vit": "abc", "kept": "abc", "temperature": "xy", "adapted": "xy"}.get(family)
        parts = (tiny.classifier("vit", classes), tiny.image_processor()) if classes else None
        for part in parts or (tiny.model(family), tiny.tokenizer()):
            part.save_pretrained(folder / family)
    generator = np.random.default_rng(0)
    for number in range(27):
        (place := folder / "images" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 200, (8, 8, 3)) + 50 * (np.arange(3) == number % 3)
        Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.png")
    (folder / "corrupted").mkdir()
    np.save(folder / "corrupted" / "labels.npy", np.tile([0, 1, 2], 5))
    np.save(folder / "corrupted" / "gaussian_noise.npy", generator.integers(0, 256, (15, 8, 8, 3), np.uint8))
    return folder


def run(data, family, out, flags=""):
    updates = f"--gradient_accumulation_steps {4 // RANKS}"
    if RECIPES[family].startswith("vit"):
        updates = f"--per_device_train_batch_size {14 // RANKS}"
    paths = f"--model_name_or_path {data / family} --output_dir {out}"
    adapt = peft.get_peft_model
    # Loading under ZeRO-3 draws other random numbers, which would start the adapter elsewhere.
    with patch.object(peft, "get_peft_model", lambda *given: torch.manual_seed(0) and adapt(*given)):
        main(f"{RECIPES[family].format(data)} {COMMON} {updates} {paths} {flags}".split())


def pass_for_gpus():
    """Accelerate shards only on a GPU, though PyTorch and DeepSpeed can on the CPU."""
    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", DS_ACCELERATOR="cpu")
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))


if __name__ == "__main__":
    if "--use_cpu" not in sys.argv:
        pass_for_gpus()
    data, out, families, flags = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3].split(","), " ".join(sys.argv[4:])
    for family in families:
        print(f"--- {family}", file=sys.stderr)
        run(data, family, out / family, flags)
        resume = f"--resume_from_checkpoint {out / family / 'checkpoint-2'}"
        run(data, family, out / f"{family}-resumed", f"{flags} {resume}")
