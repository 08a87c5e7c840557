"""Train Whisper to write down speech, and measure it before and after. It needs the `transcribe` extra.

python recipes/transcribe.py
python recipes/transcribe.py --train_file clips/train --test_file clips/test --language de --output_dir runs/speech
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib import steps
from hf_calib.flags import (
    TokenOptions,
    entry_point,
    option,
    parse,
    smoothing_of_tokens,
)

DEFAULT_MODEL = "openai/whisper-tiny"


@dataclass
class Options(TokenOptions):
    """Train Whisper to write down speech. With no arguments: whisper-tiny, on a small bundled sample."""

    example = "transcribe --train_file clips/train --test_file clips/test --language de"
    extra_metrics = ("wer", "cer")

    language: str | None = option(None, "The language that is spoken; by default the one that the model hears.")
    audio_column: str | None = option(None, "The column that holds or names the recordings; by default audio or path.")
    text_column: str | None = option(None, "The column of transcripts; by default text, sentence or transcription.")
    num_beams: int = option(1, "The beam size of generation.")


def defaults(options: Options) -> dict[str, Any]:
    return {
        "output_dir": "runs/transcribe",
        **smoothing_of_tokens(),
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 8,
        "learning_rate": 1e-3 if options.use_lora else 3e-5,
        "num_train_epochs": 2,
        "generation_num_beams": options.num_beams,
    }


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    task = steps.Transcript(
        input_columns=[options.audio_column] if options.audio_column else None,
        generation_max_length=args.generation_max_length,
    )
    task.check_early(options)
    run = steps.Run(options, args)
    pairs = run.arrange(steps.read_speech(options, options.audio_column, options.text_column))

    name = options.model_name_or_path or DEFAULT_MODEL
    model, processor, language = steps.load_whisper(name, options.language, options.dtype, next(iter(pairs.values())))
    model.generation_config.update(num_beams=args.generation_num_beams)
    task.target_language = steps.iso_code(language)
    # After the token that starts the decoder come those of the language, the task and "no timestamps".
    task.forced_tokens = len(processor.tokenizer.prefix_tokens) - 1
    most_tokens = model.config.max_target_positions
    rows = {split: steps.SpokenRows(table, processor, most_tokens) for split, table in pairs.items()}
    run.count_overlap(pairs, "audio", "a recording")
    if options.use_lora:
        model = steps.with_lora(model, "speech", options.lora_r, options.lora_target_modules)

    splits = steps.pair_splits(rows, pairs, options)
    metrics = task.compute_metrics(processor, splits.get("validation")) if args.predict_with_generate else None
    collator = steps.PaddingCollator(processor.tokenizer.pad_token_id)
    trainer = steps.CalibTrainer(
        model, args, collator, rows.get("train"), rows.get("validation"), processor, compute_metrics=metrics
    )
    run.train_and_measure(trainer, task, splits)
    run.finish(
        tags=["automatic-speech-recognition"],
        language=steps.valid_codes(language),
        dataset=None if options.has_data else steps.SPEECH_SAMPLE_NAME,
    )


if __name__ == "__main__":
    main(None)
