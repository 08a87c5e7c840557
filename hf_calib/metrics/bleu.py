"""BLEU and chrF by sacreBLEU, with intervals over sentences."""

from typing import Any

import numpy as np
import sacrebleu

from hf_calib.metrics.intervals import Bootstrap, Estimate

# sacreBLEU's default splits at spaces, which these languages do not write between words.
_TOKENIZERS = {"zh": "zh", "yue": "zh", **dict.fromkeys(("ja", "th", "km", "lo", "my", "bo", "dz"), "char")}


def scorers(target_language: str) -> dict[str, Any]:
    tokenizer = _TOKENIZERS.get(target_language.partition("-")[0])
    return {"bleu": sacrebleu.BLEU(tokenize=tokenizer), "chrf": sacrebleu.CHRF()}


def sentence_chrf(translations: list[str], references: list[str]) -> np.ndarray:
    scorer = sacrebleu.CHRF()
    pairs = zip(translations, references, strict=True)
    return np.array([scorer.sentence_score(translation, [reference]).score for translation, reference in pairs])


def translation_estimates(
    bootstrap: Bootstrap, translations: list[str], references: list[str], target_language: str
) -> dict[str, Estimate]:
    estimates = {}
    for name, scorer in scorers(target_language).items():
        # The two calls that sacreBLEU's own significance tests make.
        sums = bootstrap.unit_sums(np.array(scorer._extract_corpus_statistics(translations, [references])))
        scores = [scorer._compute_score_from_stats(row.tolist()) for row in sums]
        estimates[name] = Estimate.from_draws(np.array([each.score for each in scores]))
        if name == "bleu":
            estimates["length_ratio"] = Estimate.from_draws(np.array([each.ratio for each in scores]))
    return estimates
