"""Commands that follow the manual of de37046, one for each kind of task. Its own code made `fixtures/release_4`.

To pin a release, run `python -m tests.released.programs_4 FOLDER` with that release installed.
"""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests import tiny
from tests.released import programs
from tests.released.programs import GENERATING, files, output_of

CHECKPOINT = "checkpoint-8"
QUICK = "--use_cpu --disable_tqdm --learning_rate 0.02 --max_steps 12 --eval_strategy no --save_steps 8"
QUICK += " --max_eval_samples 60"
TEXTS = f"classify-text --model_name_or_path bert {QUICK} {files('tickets.csv')}"
PAIRS = f"--model_name_or_path t5 {QUICK} {files('pairs.csv')} {GENERATING}"
IMAGES = f"classify-images {QUICK} --hidden_size 8 --num_layers 1 --max_diagnostic_samples 8 --architecture vit"
MEASURED = "--use_cpu --disable_tqdm --repair temperature --max_eval_samples 60"

# For each run: its command, and what `predict` is then given.
RUNS = {
    "classes": (f"{TEXTS} --max_error 0.6 --coverage 0.8 --repair vector", "test_tickets.csv"),
    "binary": (f"{TEXTS} --label_column urgent --repair platt", "test_tickets.csv"),
    "labels": (f"{TEXTS} --label_column topics --multi_label --repair vector", "test_tickets.csv"),
    "adapter": (f"{TEXTS} --use_lora --lora_r 2", "test_tickets.csv"),
    "tags": (f"tag-tokens --model_name_or_path bert {QUICK} {files('words.conll')}", "test_words.conll"),
    "translation": (f"translate {PAIRS} --max_error 0.9 --min_quality 5", "test_pairs.csv"),
    "summary": (f"summarize {PAIRS} --text_column en --summary_column de", "test_pairs.csv"),
    "text": (
        f"language-model --model_name_or_path gpt2 {QUICK} {files('pairs.csv')} --text_column en --block_size 16",
        "test_pairs.csv --text_column en",
    ),
    "completion": (
        f"language-model --model_name_or_path gpt2 {QUICK} {files('pairs.csv')} --prompt_column en "
        "--completion_column de --block_size 16",
        "test_pairs.csv --max_new_tokens 4",
    ),
    "chat": (
        f"language-model --model_name_or_path llama {QUICK} {files('chats.jsonl')}",
        "test_chats.jsonl --max_new_tokens 4",
    ),
    "masked": (
        f"language-model --model_name_or_path bert {QUICK} {files('pairs.csv')} --text_column en --mlm_probability 0.5",
        "test_pairs.csv --text_column en",
    ),
    "transcript": (
        f"transcribe --model_name_or_path whisper {QUICK} {files('clips')} --language en",
        "test_clips",
    ),
    "images": (f"{IMAGES} {files('photos')} --head_temperature no_csg", "test_photos"),
    "image_labels": (f"{IMAGES} {files('photos.csv')} --multi_label", "test_photos"),
    "choices": (
        f"multiple-choice --model_name_or_path gpt2 {MEASURED} --validation_file data/validation_questions.csv "
        "--test_file data/test_questions.csv",
        "test_questions.csv",
    ),
    "prompted": (
        "calibrate gpt2 --validation_file data/validation_letters.csv --labels a b c --prompt {text}",
        "test_letters.csv",
    ),
}
TRAINED = [run for run in RUNS if run not in ("choices", "prompted")]


def write_inputs():
    """Made-up data and tiny models, into the current folder."""
    programs.write_inputs()
    for part in (tiny.model("llama"), tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)):
        part.save_pretrained("llama")
    _write_whisper()
    for shift, split in enumerate(("train", "validation", "test")):
        pairs = pd.read_csv(f"data/{split}_pairs.csv").itertuples()
        chats = [[{"role": "user", "content": en}, {"role": "assistant", "content": de}] for _, en, de in pairs]
        pd.DataFrame({"messages": chats}).to_json(f"data/{split}_chats.jsonl", orient="records", lines=True)
        tickets = pd.read_csv(f"data/{split}_tickets.csv")
        letters = pd.DataFrame({"text": tickets.text, "label": tickets.label.str[-1]})
        letters.to_csv(f"data/{split}_letters.csv", index=False)
        photos = [f"{split}_photos/class{n % 3}/{n}.png,class{n % 3}{';odd' * (n % 2)}" for n in range(24)]
        Path(f"data/{split}_photos.csv").write_text("\n".join(["image,label", *photos]) + "\n")
        clips, lines = Path(f"data/{split}_clips"), ["file_name,sentence"]
        clips.mkdir()
        for number in range(12):
            word, pitch = [("lo", 300), ("hi", 1500)][number % 2]
            tone = 0.5 * np.sin(2 * np.pi * (pitch + 12 * shift + number) * np.arange(8000) / 16000)
            soundfile.write(clips / f"{number}.wav", tone, 16000)
            lines.append(f"{number}.wav,{word}")
        (clips / "metadata.csv").write_text("\n".join(lines) + "\n")


def _write_whisper():
    """With a vocabulary of bytes, since Whisper's own takes megabytes."""
    names = ["endoftext", "startoftranscript", "en", "translate", "transcribe", "startofprev", "notimestamps"]
    special = [f"<|{name}|>" for name in names]
    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), *special])}
    end, start, english, translate, transcribe, _, no_timestamps = (vocabulary[token] for token in special)
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], pad_token=special[0], extra_special_tokens=special[1:])
    tokens = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    parts = (("layers", 1), ("ffn_dim", 8), ("attention_heads", 2))
    sizes = {f"{side}_{part}": size for side in ("encoder", "decoder") for part, size in parts}
    sizes |= {"d_model": 8, "max_source_positions": 50, "max_target_positions": 48, "vocab_size": len(vocabulary)}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**sizes, **tokens, init_std=0.1, begin_suppress_tokens=None)
    )
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=10,
        is_multilingual=True,
        lang_to_id={"<|en|>": english},
        task_to_id={"translate": translate, "transcribe": transcribe},
        no_timestamps_token_id=no_timestamps,
    )
    for part in (model, transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer)):
        part.save_pretrained("whisper")


def predictions_of(model, run):
    output_of(f"predict {model} data/{RUNS[run][1]} --output data/{model}.jsonl")
    return [json.loads(line) for line in Path(f"data/{model}.jsonl").read_text().splitlines()][:8]


def record():
    write_inputs()
    inputs, outputs = list(Path().iterdir()), {}
    for run, (command, _) in RUNS.items():
        output_of(f"{command} --output_dir {run}")
        output_of(f"export {run} {run}_export")
        outputs |= {f"predict {model}": predictions_of(model, run) for model in (run, f"{run}_export")}
        outputs[f"report {run}"] = json.loads(output_of(f"report {run} --json"))
    programs.store(outputs, [*inputs, *Path().glob("*/checkpoint-12")])


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        record()
