"""What a head temperature, MaCS, distillation, loading and CSG cost, on CIFAR-10.

python benchmarks/classifier_costs.py TRAIN_PARQUET [--rounds 100]
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from measuring import hardware, median_seconds, now

from hf_calib import CalibArguments, CalibTrainer, cumulative_spectral_gradient
from hf_calib.data.images import ProcessedImages
from hf_calib.tasks.class_data import encoded_labels
from hf_calib.tasks.image_data import read_images
from hf_calib.tasks.image_models import image_collator, small_vit
from hf_calib.tasks.options import ImageOptions

BATCH = 64


def step_of(trainer: CalibTrainer, batch: dict[str, Any]) -> Callable[[], None]:
    """One update as the training loop makes it."""
    trainer.train()
    trainer._install_head(trainer._source(trainer.train_dataset))  # Training has folded it, and dropped the optimiser.
    trainer.create_optimizer()
    trainer._is_training = True  # Mixup and the perturbation run only in training.

    def step() -> None:
        trainer.training_step(trainer.model, batch, torch.tensor(BATCH))
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        trainer.optimizer.step()
        trainer.model.zero_grad()

    return step


def main(path: Path, rounds: int) -> None:
    options, (found, names) = (
        ImageOptions(train_file=str(path)),
        read_images(path, [{"image": ["image"], "label": ["label"]}]),
    )
    assert names is not None
    teacher, processor = small_vit(found, names, options, width=192)
    rows = ProcessedImages(found, encoded_labels({"train": found}, names)["train"], processor, training=True)
    collate = image_collator(processor, options)

    def load() -> dict[str, Any]:
        return collate(rows.__getitems__(torch.randint(len(rows), (BATCH,)).tolist()))

    def trainer(teacher: Any = None, **settings: Any) -> CalibTrainer:
        args = CalibArguments(tempfile.gettempdir(), max_steps=1, save_strategy="no", disable_tqdm=True, **settings)
        model = small_vit(found, names, options)[0]
        return CalibTrainer(
            model, args, collate, rows, None, processor, teacher=teacher, teacher_processing_class=processor
        )

    batch, distilling = load(), trainer(teacher, mixup_alpha=1.0)
    runs = {
        "plain": step_of(trainer(), batch),
        "temperature": step_of(trainer(head_temperature="auto"), batch),
        "macs": step_of(trainer(macs=True), batch),
        "distill": step_of(distilling, batch),
    }
    seconds = median_seconds(runs | {"teacher": lambda: distilling.teacher.logits(batch), "load": load}, rounds)
    print(
        f"A plain step takes {seconds['plain']:.3f} s; "
        f"loading and augmenting {seconds['load'] / seconds['plain']:.1%} of that."
    )
    print(f"A head temperature: {seconds['temperature'] / seconds['plain']:.3f}× a plain step.")
    print(f"MaCS: {seconds['macs'] / seconds['plain']:.2f}× a plain step.")
    print(
        f"Distillation with mixup: {seconds['distill'] / (seconds['plain'] + seconds['teacher']):.2f}× a "
        "plain step and the teacher's forward pass."
    )

    pixels = torch.stack([row["pixel_values"] for row in rows.__getitems__(range(len(rows)))]).flatten(1) / 255
    values = [cumulative_spectral_gradient(pixels, rows.labels, seed=seed) for seed in range(3)]
    print(f"CSG of {len(rows):,} images' pixels, under three seeds: {', '.join(f'{value:.3f}' for value in values)}.")
    many = pixels[torch.arange(50_000) % len(pixels)] + 0.01 * torch.randn(50_000, 1)
    for count in (10, 1000):
        start = now()
        cumulative_spectral_gradient(many, torch.arange(50_000) % count)
        print(f"CSG of 50,000 × {many.shape[1]:,} features in {count:,} made-up classes: {now() - start:.1f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parquet", type=Path)
    parser.add_argument("--rounds", type=int, default=100)
    flags = parser.parse_args()
    print(hardware())
    main(flags.parquet, flags.rounds)
