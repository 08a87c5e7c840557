import json

import pytest
import sentencepiece
import torch
import transformers
from datasets import Dataset

import hf_calib
from hf_calib.calibration.repairs import Repair
from hf_calib.cli import main
from hf_calib.data.text import tokenise_pairs
from hf_calib.metrics.texts import bleu_and_chrf
from hf_calib.modeling.generation import generate_scored
from hf_calib.tasks.languages import iso_code, language_marks, set_codes, source_prefix, valid_codes
from tests import tiny


def set_languages(tokenizer, model, source, target):
    ((_, codes),) = language_marks(tokenizer, model.config, [(source, target)], None)
    set_codes(tokenizer, model, codes)


def m2m100_tokenizer(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b c"]),
        model_prefix=str(folder / "pieces"),
        model_type="char",
        vocab_size=7,
        minloglevel=2,
    )
    (folder / "vocab.json").write_text(
        json.dumps({word: number for number, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a"])})
    )
    return transformers.M2M100Tokenizer(str(folder / "vocab.json"), str(folder / "pieces.model"))


@pytest.mark.parametrize("asked", [("fr", "de"), ("fr_XX", "deu_Latn")])
@pytest.mark.parametrize(
    ("build", "source", "target", "setting"),
    [
        (lambda folder: transformers.MBartTokenizer(), "fr_XX", "de_DE", "decoder_start_token_id"),
        (lambda folder: transformers.MBart50Tokenizer(), "fr_XX", "de_DE", "forced_bos_token_id"),
        (lambda folder: transformers.NllbTokenizer(), "fra_Latn", "deu_Latn", "forced_bos_token_id"),
        (m2m100_tokenizer, "__fr__", "__de__", "forced_bos_token_id"),
    ],
)
def test_language_codes_reach_both_sides_and_generation(tmp_path, build, source, target, setting, asked):
    tokenizer, model = build(tmp_path), tiny.model("mbart")
    set_languages(tokenizer, model, *asked)
    source, target = tokenizer.convert_tokens_to_ids([source, target])
    assert tokenizer.unk_token_id not in (source, target)
    assert getattr(model.generation_config, setting) == target
    tokenizer.save_pretrained(tmp_path / "saved")
    for each in (tokenizer, type(tokenizer).from_pretrained(tmp_path / "saved")):
        encoded = each("a", text_target="a")
        assert source in encoded.input_ids
        assert target in encoded.labels


def test_an_unknown_language_lists_the_known():
    with pytest.raises(ValueError, match=r"does not know the language 'xx'.*de_DE"):
        set_languages(transformers.MBartTokenizer(), tiny.model("mbart"), "en", "xx")


def test_prefixes():
    config = tiny.config("t5")
    assert source_prefix(config, "fr", "de_DE", None) == "translate French to German: "
    assert source_prefix(config, "fr", "de", "") == source_prefix(config, "fr", "de", None) == ""
    assert source_prefix(tiny.config("bart"), "fr", "de", None) == ""


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("zh-TW", "zho_Hant"),
        ("zh", "zho_Hans"),
        ("jpn", "jpn_Jpan"),
        ("km", "khm_Khmr"),
        ("ar", "arb_Arab"),
        ("pt-BR", "por_Latn"),
        ("German", "deu_Latn"),
        ("no", "nob_Latn"),
        ("fa", "pes_Arab"),
    ],
)
def test_any_code_finds_the_models_own(asked, expected):
    tokenizer = transformers.NllbTokenizer()
    set_languages(tokenizer, tiny.model("mbart"), "en", asked)
    assert tokenizer.tgt_lang == expected


def test_another_script_is_not_passed_off_as_the_same():
    with pytest.raises(ValueError, match="Use one of: zh_CN"):
        set_languages(transformers.MBart50Tokenizer(), tiny.model("mbart"), "en", "zh-TW")


@pytest.mark.parametrize("asked", ["gsw_Latn", "srp_Latn", "sr-Latn", "br"])
def test_a_close_language_is_not_passed_off_as_the_same(asked):
    with pytest.raises(ValueError, match=f"does not know the language '{asked}'"):
        set_languages(transformers.NllbTokenizer(), tiny.model("mbart"), "en", asked)


@pytest.mark.parametrize(
    ("family", "tags", "asked", "prefix"),
    [
        ("t5", ["<2de>", "<2fr>"], "German", "<2de> "),
        ("marian", [">>cmn<<", ">>cmn_Hans<<", ">>cmn_Hant<<", ">>yue<<"], "zh", ">>cmn_Hans<< "),
    ],
)
def test_the_target_gets_the_tag_that_the_vocabulary_has(family, tags, asked, prefix):
    tokenizer, model = tiny.tokenizer(), tiny.model(family)
    tokenizer.add_tokens(tags)
    set_languages(tokenizer, model, "en", asked)
    assert source_prefix(model.config, "en", asked, None) == prefix


@pytest.mark.parametrize("tokenizer_closes", [False, True])
def test_every_target_ends_in_one_end_token(tokenizer_closes):
    vocabulary = {token: number for number, token in enumerate(["<pad>", "<eos>", "<bos>", "<unk>", "a", "▁"])}
    tokenizer = transformers.GemmaTokenizer(vocab=vocabulary, merges=[], add_eos_token=tokenizer_closes)
    rows = tokenise_pairs(
        Dataset.from_dict({"source": ["a", "a"], "target": ["a", "a" * 9]}), "train", tokenizer, "", 5, 5
    )
    assert rows["labels"][:] == [[4, 1], [4, 4, 4, 4, 1]]


def test_a_token_that_only_the_tokenizer_has_is_named(tmp_path, say):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([*(f"spare{number}" for number in range(tiny.CLASSES)), "Servus"])
    for part in (tiny.model("t5"), tokenizer):
        part.save_pretrained(tmp_path / "base")
    (tmp_path / "pairs.csv").write_text("en,de\n" + "".join(f"{each},Servus\n" for each in "abcdef"))
    flags = f"--model_name_or_path {tmp_path}/base --train_file {tmp_path}/pairs.csv --output_dir {tmp_path}/run"
    with pytest.raises(SystemExit, match=r"needs the token 'Servus'.*resize_token_embeddings"):
        say("translate", *flags.split())


def test_an_end_that_the_default_limit_forces_is_flagged():
    model = tiny.model("bart", max_position_embeddings=24).eval()
    model.generation_config.update(forced_eos_token_id=tiny.EOS, max_length=None)
    model.final_logits_bias[0, tiny.EOS] = -100
    (written,) = generate_scored(model, {"input_ids": torch.tensor([[5, 6, tiny.EOS]])}, {}, tiny.PAD, Repair())
    assert (written.tokens[-1], written.hit_limit) == (tiny.EOS, True)


def test_a_text_with_the_unknown_token_is_never_accepted(tmp_path):
    """It learns to write a word and then `<unk>`, where a letter of the targets is missing."""
    for part in (tiny.model("t5"), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    rows = "".join(f"{each},{'b Ä' if each == 'a' else 'b c d'}\n" for each in "abcdef" * 10)
    (tmp_path / "pairs.csv").write_text(f"en,de\n{rows}", encoding="utf-8")
    flags = f"--model_name_or_path {tmp_path}/base --train_file {tmp_path}/pairs.csv --output_dir {tmp_path}/run"
    quick = "--use_cpu --disable_tqdm --learning_rate 0.02 --max_steps 60 --num_beams 1 --source_prefix="
    main(["translate", *f"{flags} {quick} --do_eval false --generation_max_length 8".split()])
    answers = hf_calib.load(tmp_path / "run").predict(["a", "e"])
    assert [(each["prediction"], each["reason_code"]) for each in answers] == [("b", "unknown_tokens"), ("b c d", None)]


def test_three_letter_codes_and_marians_tag():
    assert source_prefix(tiny.config("t5"), "eng", "deu", None) == "translate English to German: "
    tokenizer, model = tiny.tokenizer(), tiny.model("marian")
    tokenizer.add_tokens([">>fra<<", ">>spa<<"])
    set_languages(tokenizer, model, "en", "fr")
    assert source_prefix(model.config, "en", "fr", None) == ">>fra<< "
    assert valid_codes("zho_Hant", "jpn", "noisy") == ["zh", "ja"]


@pytest.mark.parametrize(
    ("code", "text"), [("zho_Hant", "我們今天去公園"), ("jpn", "今日は公園に行く"), ("km", "ខ្ញុំទៅផ្សារ")]
)
def test_bleu_splits_a_script_without_spaces(code, text):
    assert bleu_and_chrf(iso_code(code), [text])["bleu"].corpus_score([text], [[text]]).score == pytest.approx(100)
