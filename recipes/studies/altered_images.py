"""Train a small new image classifier on labels that were made wrong, or on images under AugMix."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from hf_calib.recipes import classify_images
from torch import Tensor

from hf_calib import steps
from hf_calib.flags import ImageOptions, InputError, entry_point, option, parse


@dataclass
class Options(ImageOptions):
    """Train a small image classifier on altered training data. The validation and test data stay as they are."""

    allows_several_labels = False

    label_noise: float = option(0.0, "The share of training labels to replace with another class, drawn at random.")
    augmix: bool = option(False, "Pass the training images through Keras's AugMix, without the paper's extra loss.")

    def check_against(self, args: Any) -> None:
        super().check_against(args)
        if not 0 <= self.label_noise < 1:
            raise InputError(f"--label_noise is {self.label_noise}, but must lie in [0, 1).")
        if self.model_name_or_path or self.freeze_backbone or not args.do_train:
            raise InputError("This script trains the whole of a new model. For anything else, use classify-images.")


def defaults(options: Any) -> dict[str, Any]:
    return classify_images.defaults(options) | {"output_dir": "runs/altered_images", "learning_rate": 3e-3}


def with_noise(labels: np.ndarray, share: float, num_classes: int, seed: int) -> np.ndarray:
    generator, noisy = np.random.default_rng(seed), labels.copy()
    chosen = generator.choice(len(labels), round(share * len(labels)), replace=False)
    noisy[chosen] = (labels[chosen] + generator.integers(1, num_classes, len(chosen))) % num_classes
    return noisy


class AugMixCollator:
    def __init__(self, collator: Any, seed: int) -> None:
        os.environ["KERAS_BACKEND"] = "torch"
        try:
            import keras
        except ImportError:
            raise InputError("--augmix needs Keras. Run: pip install keras") from None
        # The further operations change contrast, colour and brightness, as some of the corruptions do.
        self._collator, self._layer = collator, keras.layers.AugMix(all_ops=False, seed=seed)

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        if rows[0]["pixel_values"].dtype == torch.uint8:  # Only training images are kept as bytes.
            pixels = torch.stack([row["pixel_values"] for row in rows]).permute(0, 2, 3, 1)
            mixed = self._layer(pixels.float(), training=True).cpu().round().clamp(0, 255).byte().permute(0, 3, 1, 2)
            rows = [row | {"pixel_values": image} for row, image in zip(rows, mixed, strict=True)]
        return self._collator(rows)

    def without_augmentation(self) -> Any:
        return self._collator.without_augmentation()


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.ImageClasses.load_dataset(options))
        loaded = steps.ImageClasses.load_model(options, args, data)
        encoded = loaded.task.encode(loaded, data, options, args)
        encoded.train.labels = with_noise(encoded.train.labels, options.label_noise, len(data.class_names), args.seed)
        trainer = steps.CalibTrainer(
            model=loaded.model,
            args=args,
            data_collator=AugMixCollator(encoded.collator, args.seed) if options.augmix else encoded.collator,
            train_dataset=encoded.train,
            eval_dataset=encoded.validation,
            processing_class=loaded.processor,
            compute_metrics=encoded.compute_metrics,
            prior=encoded.prior,
        )
        recipe.train(trainer, loaded.task, encoded)
        steps.add_robustness(recipe, options)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
