"""Train Whisper to write down speech, and measure it before and after. It needs the `transcribe` extra.

python recipes/transcribe.py
python recipes/transcribe.py --train_file clips/train --test_file clips/test --language de --output_dir runs/speech
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import TranscriptOptions, entry_point, parse, smoothing_of_tokens


@dataclass
class Options(TranscriptOptions):
    """Train Whisper to write down speech. With no arguments: whisper-tiny, on a small bundled sample."""

    example = "transcribe --train_file clips/train --test_file clips/test --language de"


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/transcribe",
        **smoothing_of_tokens(),
        "per_device_train_batch_size": 8,
        "learning_rate": 1e-3 if options.use_lora else 3e-5,
        "num_train_epochs": 2,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.Transcript.load_dataset(options))
        loaded = steps.Transcript.load_model(options, args, data)
        encoded = loaded.task.encode(loaded, data, options, args)
        trainer = steps.CalibTrainer(
            model=loaded.model,
            args=args,
            data_collator=encoded.collator,
            train_dataset=encoded.train,
            eval_dataset=encoded.validation,
            processing_class=loaded.processor,
            compute_metrics=encoded.compute_metrics,
        )
        recipe.train(trainer, loaded.task, encoded)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
