"""BLEU and chrF as `evaluate` modules that need no network."""

from typing import Any

import datasets
import evaluate

from hf_calib.metrics.bleu import scorers


class _SacreBleuMetric(evaluate.Metric):
    key: str

    def __init__(self, target_language: str = "", **options: Any) -> None:
        self.target_language = target_language
        super().__init__(**{"keep_in_memory": True, **options})

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=f"Corpus-level {self.key} by sacreBLEU, with its signature.",
            citation="Post (2018), A Call for Clarity in Reporting BLEU Scores",
            features=datasets.Features(
                {"predictions": datasets.Value("string"), "references": datasets.Value("string")}
            ),
        )

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, Any]:
        scorer = scorers(self.target_language)[self.key]
        score = scorer.corpus_score(predictions, [references]).score
        return {self.key: score, f"{self.key}_signature": str(scorer.get_signature())}


class Bleu(_SacreBleuMetric):
    key = "bleu"


class Chrf(_SacreBleuMetric):
    key = "chrf"


def translation_scores(translations: list[str], references: list[str], target_language: str) -> dict[str, Any]:
    modules = evaluate.combine([Bleu(target_language), Chrf(target_language)])
    return modules.compute(predictions=translations, references=references)
