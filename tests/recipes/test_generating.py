"""Summaries and transcripts."""

import io
import json
import re

import jiwer
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import torch.nn.functional as F
import transformers
from rouge_score.rouge_scorer import RougeScorer

import hf_calib
from hf_calib.errors import InputError
from hf_calib.inference.labelling import truths_in
from hf_calib.io.flags import FileFormat
from hf_calib.metrics.texts import SummaryMeasures, TranscriptMeasures
from hf_calib.tasks import recordings as audio
from tests import tiny
from tests.shortcuts import text_estimates

QUICK = "--use_cpu --disable_tqdm --eval_strategy no --save_strategy no"
PITCHES = {"low": 300, "high": 1500}
LAYOUT = {"audio": audio.AUDIO_NAMES, "text": audio.TRANSCRIPT_NAMES}


def scores(kind, outputs, references):
    estimates = text_estimates(
        {"summary": SummaryMeasures, "transcript": TranscriptMeasures}[kind], outputs, references
    )
    return {name: estimate.value for name, estimate in estimates.items()}


def test_rouge_is_the_librarys_in_english_and_sees_other_scripts():
    outputs, references = ["The dogs were running, far!", "it's 3 o'clock", ""], ["A dog runs far", "It is 3", "a"]
    each = [
        RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score(*pair)
        for pair in zip(references, outputs, strict=True)
    ]
    expected = [100 * np.mean([row[name].fmeasure for row in each]) for name in each[0]]
    assert list(scores("summary", outputs, references).values()) == pytest.approx(expected)
    assert scores("summary", ["собака бежит", "狗在跑步"], ["собака спит", "狗在睡觉"])["rouge1"] == pytest.approx(50)


def test_error_rates_are_over_the_whole_corpus_without_case_and_punctuation():
    rates = scores("transcript", ["Hello, World!", "a c d e", ""], ["hello world", "a b c", "no"])
    plain = (["hello world", "a b c", "no"], ["hello world", "a c d e", ""])
    assert rates == pytest.approx({"wer": 4 / 6, "cer": jiwer.cer(*plain)})


@pytest.mark.parametrize(("family", "flags"), [("t5", ""), ("bart", "--use_lora")])
def test_summaries_from_training_to_prediction(corpus, say, run, family, flags):
    model = tiny.model(family)
    forced = model.generation_config.forced_bos_token_id = tiny.MASK if family == "bart" else None
    tokenizer = tiny.tokenizer()
    if forced:
        tokenizer.backend_tokenizer.post_processor = tiny.processors.TemplateProcessing(
            "<mask> $A </s>", special_tokens=[("</s>", tiny.EOS), ("<mask>", tiny.MASK)]
        )
    for part in (model, tokenizer):
        part.save_pretrained(corpus / "base")
    for split in ("train", "test"):
        texts = (corpus / f"{split}.en").read_text().splitlines()
        pd.DataFrame({"article": texts, "highlights": [f"z {text[0]}" for text in texts]}).to_csv(
            corpus / f"{split}.csv"
        )
    say(
        *f"summarize --model_name_or_path {corpus}/base --train_file {corpus}/train.csv --test_file {corpus}/test.csv "
        f"--output_dir {corpus}/run {QUICK} --max_steps 40 --learning_rate 0.02 --max_target_length 8 --source_prefix= "
        f"--num_beams 2 {flags}".split()
    )
    results = json.loads((corpus / "run" / "all_results.json").read_text())
    stored = pd.read_parquet(corpus / "run" / "test_predictions.parquet")
    assert results["test_tokens"] == 9 * 3
    assert tiny.stored_prior(corpus / "run")[tiny.MASK] < 0.001
    assert results["test_rouge1"] >= 50 > results["before_rouge1"]
    assert run("report", corpus / "run")["metrics"]["rouge_l"]["value"] == pytest.approx(results["test_rouge_l"])
    assert (corpus / "run" / "test_summaries.txt").read_text().splitlines() == stored.prediction.tolist()
    say("predict", corpus / "run", corpus / "test.csv", "--output", corpus / "new.csv")
    again = pd.read_csv(corpus / "new.csv")
    assert again.prediction.tolist() == stored.prediction.tolist()
    assert again.confidence.to_numpy() == pytest.approx(stored.confidence.to_numpy(), rel=1e-4)
    say("export", corpus / "run", corpus / "model")
    config = transformers.GenerationConfig.from_pretrained(corpus / "model")
    assert (config.num_beams, config.max_length, config.forced_bos_token_id) == (2, 8, forced)


def tone(pitch, rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Whisper's tokenizer and settings, on a tiny model that hears one second."""
    folder, name = tmp_path_factory.mktemp("whisper"), "openai/whisper-tiny"
    sizes = {
        f"{side}_{part}": size
        for side in ("encoder", "decoder")
        for part, size in (("layers", 1), ("ffn_dim", 32), ("attention_heads", 2))
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(name, d_model=32, max_source_positions=50, init_std=0.1, **sizes)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    model.generation_config.max_length = 10
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for part in (model, transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer)):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    lines = ["file_name;Sentence;speaker"]
    for number, rate in enumerate([8000, 16000, 22050, 44100] * 3):
        word = list(PITCHES)[number % 3 == 0]
        name, samples = f"{number}.{'flac' if number % 2 else 'wav'}", tone(PITCHES[word] + number, rate)
        soundfile.write(tmp_path / "clips" / name, np.stack([samples] * (1 + number % 2), 1), rate)
        lines.append(f"{name};{word};s{number % 2}")
    (tmp_path / "clips" / "metadata.csv").write_text("\n".join(lines))
    return tmp_path / "clips"


@pytest.mark.parametrize("flags", ["", pytest.param("--use_lora", marks=pytest.mark.slow)])
def test_transcripts_from_training_to_prediction(whisper, clips, say, flags, monkeypatch):
    out = clips.parent
    files = " ".join(f"--{split}_file {clips}" for split in ("train", "validation", "test"))
    say(
        *f"transcribe --model_name_or_path {whisper} {files} --output_dir {out}/run {QUICK} --max_steps 40 "
        f"--learning_rate 0.01 --language German {flags}".split()
    )
    results = json.loads((out / "run" / "all_results.json").read_text())
    stored = pd.read_parquet(out / "run" / "test_predictions.parquet")
    assert results["test_tokens"] == 12 * 2
    assert results["test_nll"] < results["before_nll"]
    assert flags or results["test_wer"] == 0 < results["before_wer"]

    say("export", out / "run", out / "model")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(out / "model")
    processor = transformers.AutoProcessor.from_pretrained(out / "model")
    prompt = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    assert tiny.stored_prior(out / "run")[prompt].max() < tiny.stored_prior(out / "run").max() / 100
    assert model.generation_config.language == "de"
    losses = []
    for name, word in zip(stored.source, stored.reference, strict=True):
        sound = audio.open_sound({"bytes": None, "path": clips / name}, name, processor.feature_extractor)
        labels = [*processor.tokenizer.encode(f" {word}", add_special_tokens=False), processor.tokenizer.eos_token_id]
        features = processor(sound, sampling_rate=16000, return_tensors="pt")
        logits = model(**features, decoder_input_ids=torch.tensor([prompt + labels[:-1]])).logits[0, 3:]
        losses.append(F.cross_entropy(logits, torch.tensor(labels)).item())
    assert results["test_repaired_nll"] == pytest.approx(np.mean(losses), rel=1e-3, abs=1e-5)

    predictor = hf_calib.load(out / "run")
    inputs = predictor.task.open_inputs(clips)
    names = [cells["audio"] for cells, _ in inputs.rows()]
    assert truths_in(predictor.task, inputs).cells == stored.set_index("source").reference[names].tolist()

    (clips / "broken.wav").write_text("no sound")
    say("predict", out / "run", clips, "--output", out / "new.csv")
    again = pd.read_csv(out / "new.csv", keep_default_na=False).set_index("audio")
    assert "missing or broken" in again.reason["broken.wav"]
    assert again.prediction[stored.source].tolist() == stored.prediction.tolist()
    assert again.confidence[stored.source].to_numpy(float) == pytest.approx(stored.confidence.to_numpy(), rel=1e-3)
    monkeypatch.chdir(out / "model")
    exec(re.search("```python\n(.*?)```", (out / "model" / "README.md").read_text("utf-8"), re.DOTALL)[1], {})


@pytest.mark.parametrize("form", ["bytes", "array", "beside"])
@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_recording_at_any_rate_gives_the_same_samples(tmp_path, form, rate):
    soundfile.write(buffer := io.BytesIO(), tone(440, rate), rate, format="WAV")
    path = tmp_path if form == "beside" else tmp_path / "rows.parquet"
    if form == "beside":
        (tmp_path / "a.wav").write_bytes(buffer.getvalue())
        (tmp_path / "a.txt").write_text("la")
    else:
        cell = {"bytes": buffer.getvalue()} if form == "bytes" else {"array": tone(440, rate), "sampling_rate": rate}
        pd.DataFrame({"audio": [cell], "path": ["gone.wav"], "text": ["la"]}).to_parquet(path)
    (row,) = audio.read_recordings(path, LAYOUT, FileFormat())
    sound = audio.open_sound(row["audio"], row["source"], transformers.WhisperFeatureExtractor())
    assert row["target"] == "la"
    assert sound[200:-200] == pytest.approx(tone(440, 16000)[200:-200], abs=1e-3)


def test_what_whisper_cannot_take_is_refused_before_training(whisper, clips, say):
    words = f"transcribe --model_name_or_path {whisper} --train_file {clips} --output_dir {clips.parent}/run".split()
    with pytest.raises(SystemExit, match="does not know the language 'zu'"):
        say(*words, "--language", "zu")
    soundfile.write(clips / "2.wav", tone(440, 8000, 2), 8000)
    with pytest.raises(SystemExit, match=r"2\.wav lasts 2\.0 seconds, and the model hears at most 1\."):
        say(*words, "--language", "en")
    (clips / "metadata.csv").unlink()
    with pytest.raises(InputError, match=r"0\.wav has no transcript"):
        audio.read_recordings(clips, LAYOUT, FileFormat())
