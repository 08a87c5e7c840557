"""Train an image classifier whose probabilities can be trusted.

python recipes/classify_images.py
python recipes/classify_images.py --train_file photos/train --test_file photos/test --macs --corruptions
python recipes/classify_images.py --dataset_name uoft-cs/cifar10 --model_name_or_path google/vit-base-patch16-224
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hf_calib import steps
from hf_calib.flags import (
    ImageOptions,
    InputError,
    entry_point,
    parse,
)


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
    epochs = 3 if options.resumes_older_run else 2
    return {
        "output_dir": "runs/classify_images",
        "head_temperature": "auto" if options.resumes_older_run and not options.has_data else None,
        "per_device_train_batch_size": 16 if fine_tunes else 64,
        "per_device_eval_batch_size": 16 if fine_tunes else 256,
        "num_train_epochs": epochs if fine_tunes else 30,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.05,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    run = steps.Run(options, args)
    tables, names = steps.read_image_splits(options)
    tables = run.arrange(tables)

    if options.model_name_or_path:
        model, processor, names = steps.load_image_classifier(options.model_name_or_path, names, options, args.do_train)
    elif args.do_train:
        model, processor = steps.small_image_model(tables["train"], names, options)
    else:
        raise InputError("--do_train false needs a trained model. Give --model_name_or_path.")
    task = steps.task_for(model)
    model = steps.ready_to_train(model, options, args)
    prior = steps.prior_from_files(options, args, names)
    rows = steps.process_images(tables, names, processor, args)
    run.count_overlap(tables, "image", "an image")

    trainer = steps.CalibTrainer(
        model,
        args,
        steps.image_collator(processor, options, args),
        rows.get("train"),
        rows.get("validation"),
        processor,
        compute_metrics=steps.macro_f1,
        prior=prior,
    )
    splits = steps.labelled_splits(rows, tables, "input")
    with steps.prepared_head(run, trainer, task, splits):
        run.train_and_measure(trainer, task, splits)
    steps.add_robustness(run, trainer, rows, options)
    run.finish(dataset=None if options.has_data else steps.DIGITS_NAME)


if __name__ == "__main__":
    main(None)
