"""What the figures say, in plain words. A claim is made only where the interval supports it."""

from hf_calib.metrics.comparison import CANNOT_TELL, Comparison, difference
from hf_calib.metrics.intervals import Estimate
from hf_calib.reporting.analysis import Analysis
from hf_calib.reporting.names import METRIC_NAMES, in_words

_SMALL_ERROR = 0.02
_FEWEST_UNITS = 10  # A bootstrap of fewer examples is far too sure of itself.


def findings(analysis: Analysis) -> list[str]:
    figures, found = analysis.raw.metrics, analysis.predictions
    lines = [
        _trust(analysis),
        f"The model is right on {in_words(figures['accuracy'], '.1%')} of {len(found.labels):,} "
        f"{'tokens' if found.is_tokens else 'examples'}. Always naming the commonest label would get "
        f"{figures['majority_baseline'].value:.1%}.",
    ]
    if "nll" in figures:
        nll, entropy = figures["nll"], figures["label_entropy"]
        worse = " That is worse than the frequencies alone." if difference(nll, entropy, -1).verdict == "B" else ""
        perplexity = f", a perplexity of {in_words(figures['perplexity'], ',.2f')}" if found.is_tokens else ""
        lines.append(
            f"Its NLL is {in_words(nll)} nats{perplexity}. "
            f"Knowing only the labels' frequencies would give {entropy.value:.3f}.{worse}"
        )
    if "bleu" in figures:
        lines.append(f"BLEU is {in_words(figures['bleu'], '.1f')}, and chrF {in_words(figures['chrf'], '.1f')}.")
    repairs = {
        "calibrated": f"A temperature of {analysis.temperature or 1:.3f}, fitted on validation data,",
        "desmoothed": "Desmoothing",
    }
    for name, measured in analysis.repaired.items():
        changes = [_change(METRIC_NAMES[key].split()[0], figures[key], measured.metrics[key]) for key in ("nll", "ece")]
        lines.append(f"{repairs[name]} {changes[0]} and {changes[1]}.")
    if analysis.threshold is not None:
        origin = "as given or stored" if analysis.rule is None else f"chosen on validation data for {analysis.rule}"
        lines.append(
            f"At a threshold of {analysis.threshold:.4g}, {origin}, precision is "
            f"{in_words(figures['precision'], '.1%')} "
            f"and recall {in_words(figures['recall'], '.1%')}."
        )
    return lines + analysis.notes


def _trust(analysis: Analysis) -> str:
    figures = analysis.raw.metrics
    gap, ece = figures["overconfidence"], figures["ece"]
    is_tiny = analysis.predictions.units[-1] + 1 < _FEWEST_UNITS
    if is_tiny or gap.low is None or gap.high is None or gap.value is None or ece.low is None or ece.high is None:
        return "There is too little data to say whether the probabilities can be trusted."
    error = f"ECE is {in_words(ece)}"
    if gap.low > 0 or gap.high < 0:
        degree = "slightly " if ece.high < _SMALL_ERROR else ""
        side, relation = ("over", "above") if gap.low > 0 else ("under", "below")
        return (
            f"The model is {degree}{side}confident: "
            f"its confidence is on average {100 * abs(gap.value):.1f} points {relation} its accuracy. {error}."
        )
    if ece.high < _SMALL_ERROR:
        return f"The model's confidence can be trusted on data like this: {error}."
    if ece.low > 0:
        return (
            f"The model's confidence is right on average, but too high in some ranges and too low in others: {error}."
        )
    return f"No miscalibration shows, but there is too little data to rule it out: {error}."


def _change(name: str, before: Estimate, after: Estimate) -> str:
    verdict = difference(after, before, -1).verdict
    if verdict == CANNOT_TELL:
        return f"does not clearly change {name} ({before.value:.3f} to {after.value:.3f})"
    return f"{'lowers' if verdict == 'A' else 'raises'} {name} from {before.value:.3f} to {after.value:.3f}"


def verdicts(comparison: Comparison) -> list[str]:
    lines = []
    for verdict, opening in (
        ("A", "A is better on"),
        ("B", "B is better on"),
        (CANNOT_TELL, "Cannot tell which is better on"),
    ):
        names = [METRIC_NAMES[name] for name, found in comparison.metrics.items() if found.verdict == verdict]
        if names:
            lines.append(f"{opening}: {', '.join(names)}.")
    counts = comparison.disagreement
    if "both_right" in counts:
        lines.append(
            (
                "Only A is right on {only_a_right:,} targets, and only B on {only_b_right:,}. "
                "Both are right on {both_right:,}, and both wrong on {both_wrong:,}."
            ).format(**counts)
        )
    if "different_translations" in counts:
        lines.append(f"{counts['different_translations']:,} translations differ.")
    return [
        *lines,
        *comparison.notes,
        "The intervals cover the choice of examples. Another training seed may give another result.",
    ]
