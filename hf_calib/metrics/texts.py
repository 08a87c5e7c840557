"""The metrics of generated text against its references: for translations, summaries and transcripts."""

from functools import cached_property
from typing import Any

import numpy as np
import regex

from hf_calib.errors import needs_extra
from hf_calib.metrics.intervals import Estimate, ratio
from hf_calib.metrics.measures import HIGHER, LOWER, NEITHER, Measures, metric
from hf_calib.metrics.predictions import rejection_ratio
from hf_calib.types import Json

TEXT_METRICS = ("bleu", "chrf", "rouge1", "rouge2", "rouge_l", "wer", "cer")
# In these scripts no space stands between words, so each letter counts as one.
_WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# sacreBLEU's default splits at spaces, which these languages do not write between words.
_TOKENIZERS = {"zh": "zh", "yue": "zh", **dict.fromkeys(("ja", "th", "km", "lo", "my", "bo", "dz"), "char")}

Texts = list[str]


# A letter of a script that puts no spaces between words. Each counts as a word.
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]")


def words_in(text: str) -> list[str]:
    return UNSPACED.sub(r" \g<0> ", text).split()


def _language_by_script(references: Texts) -> str:
    """Enough to choose sacreBLEU's tokenizer, where nobody named the language."""
    import regex

    text = "".join(references)
    unspaced, han = len(regex.findall(_WORD, text)), len(regex.findall(r"\p{Han}", text))
    if 2 * unspaced <= len(regex.findall(r"\p{L}", text)):
        return ""
    return "zh" if han > 0.9 * unspaced else "ja"


def bleu_and_chrf(language: str, references: Texts) -> Json:
    import sacrebleu

    tokenizer = _TOKENIZERS.get((language or _language_by_script(references)).partition("-")[0])
    return {"bleu": sacrebleu.BLEU(tokenize=tokenizer), "chrf": sacrebleu.CHRF()}


def sentence_chrf(outputs: Texts, references: Texts) -> np.ndarray:
    scorer, pairs = bleu_and_chrf("", [])["chrf"], zip(outputs, references, strict=True)
    return np.array([scorer.sentence_score(output, [reference]).score for output, reference in pairs])


class _Words:
    """The library's tokenizer, with its stemming, keeps only a to z. Any other word is kept here as it is."""

    def __init__(self, english: Any) -> None:
        import regex

        self._english, self._pattern = english, regex.compile(rf"{_WORD}|(?:(?!{_WORD})[\p{{L}}\p{{M}}\p{{N}}])+")

    def tokenize(self, text: str) -> list[str]:
        words = self._pattern.findall(text.lower())
        return [token for word in words for token in (self._english.tokenize(word) if word.isascii() else [word])]


def rouges(outputs: Texts, references: Texts) -> np.ndarray:
    """`[rows, 3]`: the F1 of ROUGE-1, ROUGE-2 and ROUGE-L."""
    with needs_extra("summarize", "ROUGE"):
        from rouge_score import rouge_scorer, tokenizers
    names, words = ["rouge1", "rouge2", "rougeL"], _Words(tokenizers.DefaultTokenizer(use_stemmer=True))
    scores = map(rouge_scorer.RougeScorer(names, tokenizer=words).score, references, outputs)
    return 100 * np.array([[score[name].fmeasure for name in names] for score in scores], np.float64)


def _edits(outputs: Texts, references: Texts) -> np.ndarray:
    """`[rows, 4]`: the edits and the reference's length, in words and in letters. Case and punctuation are free."""
    with needs_extra("transcribe", "The word error rate"):
        import jiwer
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    rows = []
    for pair in zip(plain(references), plain(outputs), strict=True):
        reference, output = (" ".join(text.split()) for text in pair)
        words = jiwer.process_words(" ".join(words_in(reference)), " ".join(words_in(output)))
        letters = jiwer.process_characters(reference, output)
        edits = [counts.substitutions + counts.deletions + counts.insertions for counts in (words, letters)]
        rows.append([edits[0], len(words_in(reference)), edits[1], len(reference)])
    return np.array(rows, np.float64)


def word_accuracy(outputs: Texts, references: Texts) -> np.ndarray:
    edits, words = _edits(outputs, references).T[:2]
    return 100 * np.maximum(0, 1 - edits / np.maximum(words, 1))


class TextMeasures(Measures):
    """A subclass gives `_draws`: each of its metrics on the data, and then in each bootstrap draw."""

    def _draws(self, outputs: Texts, references: Texts) -> dict[str, np.ndarray]:
        return {}

    @cached_property
    def _estimates(self) -> dict[str, Estimate]:
        texts = self.predictions.texts
        draws = self._draws(texts["prediction"], texts["reference"]) if "prediction" in texts else {}
        return {name: Estimate.from_draws(values) for name, values in draws.items()}

    @metric("PRR", HIGHER, "How well confidence finds the bad sentences: 0 is chance, and 1 perfect.")
    def prr(self) -> Estimate | None:
        sentences = self.predictions.sentences
        return None if sentences is None else rejection_ratio(sentences, self.bootstrap)


class TranslationMeasures(TextMeasures):
    def _draws(self, outputs: Texts, references: Texts) -> dict[str, np.ndarray]:
        draws = {}
        for name, scorer in bleu_and_chrf(self.predictions.about.get("target_language", ""), references).items():
            # The two calls that sacreBLEU's own significance tests make.
            sums = self.bootstrap.unit_sums(np.array(scorer._extract_corpus_statistics(outputs, [references])))
            scores = [scorer._compute_score_from_stats(row.tolist()) for row in sums]
            draws[name] = np.array([each.score for each in scores])
            if name == "bleu":
                draws["length_ratio"] = np.array([each.ratio for each in scores])
        return draws

    @metric("BLEU", HIGHER, "Overlap with the reference in runs of words, from 0 to 100.")
    def bleu(self) -> Estimate | None:
        return self._estimates.get("bleu")

    @metric("chrF", HIGHER, "Overlap with the reference in runs of letters, from 0 to 100.")
    def chrf(self) -> Estimate | None:
        return self._estimates.get("chrf")

    @metric("Length ratio", NEITHER, "The length of the output over that of the reference.")
    def length_ratio(self) -> Estimate | None:
        return self._estimates.get("length_ratio")


class SummaryMeasures(TextMeasures):
    def _draws(self, outputs: Texts, references: Texts) -> dict[str, np.ndarray]:
        *sums, rows = self.bootstrap.unit_sums(np.column_stack([rouges(outputs, references), np.ones(len(outputs))])).T
        return {name: total / rows for name, total in zip(("rouge1", "rouge2", "rouge_l"), sums, strict=True)}

    @metric("ROUGE-1", HIGHER, "Overlap with the reference in words, from 0 to 100.")
    def rouge1(self) -> Estimate | None:
        return self._estimates.get("rouge1")

    @metric("ROUGE-2", HIGHER, "The same in pairs of words.")
    def rouge2(self) -> Estimate | None:
        return self._estimates.get("rouge2")

    @metric("ROUGE-L", HIGHER, "The same in the longest run of words that both have in order.")
    def rouge_l(self) -> Estimate | None:
        return self._estimates.get("rouge_l")


class TranscriptMeasures(TextMeasures):
    def _draws(self, outputs: Texts, references: Texts) -> dict[str, np.ndarray]:
        sums = self.bootstrap.unit_sums(_edits(outputs, references)).T
        return {"wer": ratio(*sums[:2]), "cer": ratio(*sums[2:])}

    @metric("WER", LOWER, "Word error rate: the words to change, add or drop, for each true word.")
    def wer(self) -> Estimate | None:
        return self._estimates.get("wer")

    @metric("CER", LOWER, "The same in letters.")
    def cer(self) -> Estimate | None:
        return self._estimates.get("cer")
