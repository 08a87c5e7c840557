"""How figures are named and written for people."""

from hf_calib.metrics.intervals import Estimate

METRIC_NAMES = {
    "accuracy": "Accuracy",
    "majority_baseline": "Majority baseline",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1 (positive class)",
    "roc_auc": "ROC AUC",
    "average_precision": "Average precision",
    "macro_f1": "Macro F1",
    "micro_f1": "Micro F1",
    "nll": "NLL (nats)",
    "nll_bits": "NLL (bits)",
    "perplexity": "Perplexity",
    "label_entropy": "Label entropy (nats)",
    "brier": "Brier score",
    "entropy": "Mean entropy (nats)",
    "confidence": "Mean confidence",
    "overconfidence": "Confidence − accuracy",
    "ece": "ECE",
    "ece_equal_mass": "ECE, equal-mass bins",
    "ece_classwise": "ECE, class-wise",
    "mce": "MCE",
    "debiased_rms_error": "Debiased RMS error",
    "bleu": "BLEU",
    "chrf": "chrF",
    "length_ratio": "Length ratio",
}


def figure(value: float | None, name: str = "") -> str:
    if value is None:
        return "undefined"
    if abs(value) >= 1e9:
        return f"{value:.3g}"
    return f"{value:,.2f}" if name in ("perplexity", "bleu", "chrf") else f"{value:.4f}"


def interval(low: float | None, high: float | None, name: str = "") -> str:
    return "" if low is None else f"[{figure(low, name)}, {figure(high, name)}]"


def in_words(estimate: Estimate, form: str = ".3f") -> str:
    bounds = "" if estimate.low is None else f" ({estimate.low:{form}} to {estimate.high:{form}})"
    return "undefined" if estimate.value is None else f"{estimate.value:{form}}{bounds}"
