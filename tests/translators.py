"""Tiny translators with random weights, laid out like the public checkpoints, and made-up pairs to train them on."""

import io
import itertools
import json
import random

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

WHO = [("The baker", "Der Bäcker"), ("The nurse", "Die Pflegerin"), ("A child", "Ein Kind"), ("We", "Wir")]
DOES = [("sees", "sieht"), ("buys", "kauft"), ("paints", "malt"), ("finds", "findet")]
WHAT = [("a boat", "ein Boot"), ("the chair", "den Stuhl"), ("two apples", "zwei Äpfel"), ("the door", "die Tür")]
PAIRS = [
    {"en": " ".join(en) + ".", "de": " ".join(de) + "."}
    for en, de in (zip(*parts, strict=True) for parts in itertools.product(WHO, DOES, WHAT))
]
random.Random(0).shuffle(PAIRS)
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
BART = {"d_model": 32, "max_position_embeddings": 128, "dropout": 0.0, "attention_dropout": 0.0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64, "layerdrop": 0.0}.items()
}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
T5 |= {"decoder_start_token_id": 0}


def texts(languages=("en", "de")):
    """Without Ä, which the tokenizers thus lack, as t5-small's does."""
    others = "translate English to German: abcdefghijklmnopqrstuvwxyz <>_0123456789"
    return [others, *(pair[language].replace("Ä", "A") for pair in PAIRS for language in languages)]


def pieces(path, languages=("en", "de")):
    """Writes a SentencePiece model, and returns its pieces and their scores."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(languages)),
        model_writer=(model := io.BytesIO()),
        vocab_size=120,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    reader = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [(reader.id_to_piece(number), reader.get_score(number)) for number in range(3, len(reader))]


def scored(folder, first):
    return [(token, 0.0) for token in first] + pieces(folder / "pieces.model")


def numbered(path, tokens):
    path.write_text(json.dumps({token: number for number, token in enumerate(dict.fromkeys(tokens))}))
    return str(path)


def merges(special):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=250, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(texts(), trainer)
    content = json.loads(tokenizer.to_str())["model"]
    return {"vocab": content["vocab"], "merges": [*map(tuple, content["merges"])]}


def nllb(folder):
    tokenizer = transformers.NllbTokenizer(**merges(SPECIAL))
    return tokenizer, transformers.M2M100Config(vocab_size=len(tokenizer) + 2, decoder_start_token_id=2, **BART)


def mbart25(folder):
    codes = transformers.models.mbart.tokenization_mbart.FAIRSEQ_LANGUAGE_CODES
    tokenizer = transformers.MBartTokenizer(vocab=scored(folder, SPECIAL) + [(c, 0.0) for c in (*codes, "<mask>")])
    return tokenizer, transformers.MBartConfig(vocab_size=len(tokenizer), forced_eos_token_id=2, **BART)


def mbart50(folder):
    tokenizer = transformers.MBart50Tokenizer(vocab=scored(folder, SPECIAL))
    return tokenizer, transformers.MBartConfig(vocab_size=len(tokenizer), decoder_start_token_id=2, **BART)


def m2m100(folder):
    tokens = [token for token, _ in scored(folder, SPECIAL)]
    tokenizer = transformers.M2M100Tokenizer(numbered(folder / "v.json", tokens), str(folder / "pieces.model"))
    return tokenizer, transformers.M2M100Config(vocab_size=len(tokens) + 108, decoder_start_token_id=2, **BART)


def marian(folder, has_two_vocabularies=False):
    english, german = ([token for token, _ in pieces(folder / f"{side}.spm", [side])] for side in ("en", "de"))
    files, sizes = [str(folder / "en.spm"), str(folder / "de.spm")], {}
    if has_two_vocabularies:
        source, target = (["</s>", "<unk>", "<pad>", *own] for own in (english, [*german, "Ä"]))
        files += [numbered(folder / "v.json", source), numbered(folder / "t.json", target)]
        sizes = {"decoder_vocab_size": len(target), "share_encoder_decoder_embeddings": False}
    else:
        source = [*dict.fromkeys(["</s>", "<unk>", *english, *german, "<pad>"])]
        files += [numbered(folder / "v.json", source)]
    ends = dict.fromkeys(("pad_token_id", "decoder_start_token_id"), source.index("<pad>"))
    config = transformers.MarianConfig(
        vocab_size=len(source), eos_token_id=0, forced_eos_token_id=0, **ends, **sizes, **BART
    )
    return transformers.MarianTokenizer(*files, separate_vocabs=has_two_vocabularies), config


def marian_two(folder):
    return marian(folder, has_two_vocabularies=True)


def byt5(folder):
    return transformers.ByT5Tokenizer(), transformers.T5Config(vocab_size=384, **T5)


def mt5(folder):
    tokenizer = transformers.T5Tokenizer(vocab=scored(folder, ["<pad>", "</s>", "<unk>"]), extra_ids=0)
    return tokenizer, transformers.MT5Config(vocab_size=len(tokenizer) + 12, **T5)


def madlad(folder):
    tokenizer = transformers.T5Tokenizer(
        vocab=scored(folder, ["<pad>", "</s>", "<unk>", "<2de>", "<2en>"]), extra_ids=0
    )
    return tokenizer, transformers.T5Config(vocab_size=len(tokenizer), **T5)


def t5gemma(folder):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    tokenizer = transformers.GemmaTokenizer(**merges(special), add_bos_token=False, add_eos_token=False)
    side = {"vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    side |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "query_pre_attn_scalar": 16}
    return tokenizer, transformers.T5GemmaConfig(encoder=side, decoder=dict(side), vocab_size=len(tokenizer))


FAMILIES = {
    each.__name__: each for each in (nllb, mbart25, mbart50, m2m100, marian, marian_two, byt5, mt5, madlad, t5gemma)
}


def saved(family, folder):
    folder = folder / family
    folder.mkdir()
    torch.manual_seed(0)
    tokenizer, config = FAMILIES[family](folder)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def data_flags(folder, rows=PAIRS):
    """The last sixth of the rows is validation and test data."""
    cut = len(rows) // 12
    parts = {"train": rows[: -2 * cut], "validation": rows[-2 * cut : -cut], "test": rows[-cut:]}
    for split, own in parts.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    return [f"--{split}_file={folder / split}.jsonl" for split in parts]
