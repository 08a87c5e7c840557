import json

import pytest
import sentencepiece
import transformers

from hf_calib.metrics.texts import bleu_and_chrf
from hf_calib.tasks.pairs import iso_code, set_languages, source_prefix, valid_codes
from tests import tiny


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
