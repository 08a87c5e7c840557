"""Train an image classifier whose probabilities can be trusted.

python recipes/classify_images.py
python recipes/classify_images.py --train_file photos/train --test_file photos/test --macs --corruptions
python recipes/classify_images.py --dataset_name uoft-cs/cifar10 --model_name_or_path google/vit-base-patch16-224
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hf_calib import steps
from hf_calib.flags import ImageOptions, entry_point, parse


@dataclass
class Options(ImageOptions):
    """Train an image classifier. With no arguments: a small ResNet, on the digits."""

    example = "classify-images --train_file photos/train --model_name_or_path facebook/dinov2-small"
    defaults_in_words: ClassVar[dict[str, str]] = {
        "learning_rate": "by the kind of model",
        "num_train_epochs": "30, or 2 for a pretrained model",
    }


def defaults(options: Options) -> dict[str, Any]:
    fine_tunes = options.model_name_or_path is not None
    return {
        "output_dir": "runs/classify_images",
        "per_device_train_batch_size": 16 if fine_tunes else 64,
        "per_device_eval_batch_size": 16 if fine_tunes else 256,
        "num_train_epochs": 2 if fine_tunes else 30,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.05,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.ImageClasses.load_dataset(options))
        loaded = steps.ImageClasses.load_model(options, args, data)
        recipe.suggest(learning_rate=loaded.learning_rate)
        encoded = loaded.task.encode(loaded, data, options, args)
        trainer = steps.CalibTrainer(
            model=loaded.model,
            args=args,
            data_collator=encoded.collator,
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
