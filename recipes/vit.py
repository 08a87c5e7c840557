"""Fine-tune a pretrained vision Transformer with the analytic temperature.

python recipes/vit.py --train_file photos/train --test_file photos/test
python recipes/vit.py --train_file photos/train --model_name_or_path google/vit-base-patch16-224 --use_lora
python recipes/vit.py --from_scratch
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hf_calib import steps
from hf_calib.flags import ImageOptions, InputError, entry_point, option, parse

DEFAULT_MODEL = "facebook/dinov2-small"


@dataclass
class Options(ImageOptions):
    """Fine-tune a vision Transformer with the analytic temperature. With no arguments: DINOv2, on 300 digits."""

    example = "vit --train_file photos/train --test_file photos/test --max_error 0.05"
    unfit_flags = ("multi_label",)
    defaults_in_words: ClassVar[dict[str, str]] = {
        "model_name_or_path": DEFAULT_MODEL,
        "learning_rate": "by the kind of model",
        "num_train_epochs": "2, or from scratch by the size of the data",
    }
    default_architecture = "vit"
    allows_several_labels = False

    from_scratch: bool = option(False, "Train a small ViT from nothing.")

    def __post_init__(self) -> None:
        if self.from_scratch and (self.model_name_or_path or self.use_lora or self.freeze_backbone):
            raise InputError("--from_scratch trains a whole new model. Leave it out to start from a pretrained one.")
        if self.architecture == "resnet":
            raise InputError("This recipe trains a ViT. For a ResNet, use classify-images.")
        if not self.from_scratch:
            self.model_name_or_path = self.model_name_or_path or DEFAULT_MODEL
            if not self.has_data:
                self.max_train_samples = self.max_train_samples or 300
        super().__post_init__()


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/vit",
        "head_temperature": "auto",
        "per_device_train_batch_size": 64 if options.from_scratch else 16,
        "per_device_eval_batch_size": 256 if options.from_scratch else 16,
        "num_train_epochs": 30 if options.from_scratch else 2,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.05,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.ImageClasses.load_dataset(options))
        recipe.suit_new_model(data)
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
        if options.corruptions or options.corruptions_dir:
            steps.add_robustness(recipe, options)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
