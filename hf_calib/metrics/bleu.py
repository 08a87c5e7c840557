"""BLEU and chrF by sacreBLEU, with intervals over sentences."""

from typing import Any

import numpy as np
import sacrebleu

from hf_calib.metrics.intervals import Bootstrap, Estimate

# sacreBLEU's default splits at spaces, which these languages do not write between words.
_TOKENIZERS = {"zh": "zh", "ja": "char", "th": "char"}


def scorers(target_language: str) -> dict[str, Any]:
    return {"bleu": sacrebleu.BLEU(tokenize=_TOKENIZERS.get(target_language)), "chrf": sacrebleu.CHRF()}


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
