"""Train a causal or masked language model with label smoothing, and measure it before and after.

    python recipes/language_model.py
    python recipes/language_model.py --model_name_or_path openai-community/gpt2 --use_lora \
        --train_file data/train.txt --validation_file data/valid.txt --test_file data/test.txt
    python recipes/language_model.py --train_file chats.jsonl --packing
    python recipes/language_model.py --model_name_or_path openai-community/gpt2 --do_train false \
        --test_file data/test.txt --block_size 1024 --stride 512
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import LanguageModelOptions, entry_point, parse, smoothing_of_tokens


@dataclass
class Options(LanguageModelOptions):
    """Train a language model with label smoothing. With no arguments: distilgpt2, on a small bundled sample."""

    example = "language-model --train_file chats.jsonl --test_file test.jsonl --use_lora"


def defaults(options: Options) -> dict[str, Any]:
    fine_tuning_rate = 5e-4 if options.use_lora else 5e-5
    return {
        "output_dir": "runs/language_model",
        # A pretrained language model is close to calibrated, and a start of 0.05 left it underconfident.
        **smoothing_of_tokens(options.from_scratch, fine_tuning_start=0.0),
        "max_tokens_per_batch": 2048 if options.has_data else 256,
        "learning_rate": 1e-3 if options.from_scratch else fine_tuning_rate,
        "num_train_epochs": 10 if options.from_scratch else 3,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.LanguageModel.load_dataset(options))
        loaded = steps.LanguageModel.load_model(options, args, data)
        encoded = loaded.task.encode(loaded, data, options, args)
        trainer = steps.CalibTrainer(
            model=loaded.model,
            args=args,
            data_collator=encoded.collator,
            train_dataset=encoded.train,
            eval_dataset=encoded.validation,
            processing_class=loaded.processor,
        )
        recipe.train(trainer, loaded.task, encoded)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
