"""Why an answer is never accepted, whatever its confidence. The same rules hold on validation data and on new data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hf_calib.metrics.predictions import REASON, Predictions

WAS_CUT = "its input was too long, and was cut"
UNKNOWN = "the tokenizer does not know much of its input"
UNFAMILIAR = "its input is unlike the data that the model was calibrated on"
_MOST_UNKNOWN = 0.3


def input_fault(tokenizer: Any, tokens: Sequence[int], text: Any, was_cut: bool, prefix: str | None = None) -> str:
    if was_cut:
        return WAS_CUT
    unknown = getattr(tokenizer, "unk_token_id", None)
    if unknown is None or unknown in (tokenizer.eos_token_id, tokenizer.pad_token_id) or unknown not in tokens:
        return ""
    special = {*tokenizer.all_special_ids} - {unknown}
    of_prefix = len(tokenizer(prefix, add_special_tokens=False).input_ids) if prefix else 0
    share = list(tokens).count(unknown) / max(1, sum(token not in special for token in tokens) - of_prefix)
    # One unknown token may stand for a whole sentence.
    kept = sum(map(str.isalnum, tokenizer.decode(tokens, skip_special_tokens=True))) - sum(
        map(str.isalnum, prefix or "")
    )
    letters = sum(map(str.isalnum, text)) if isinstance(text, str) else 0
    return UNKNOWN if max(share, 1 - kept / letters if letters else 0) > _MOST_UNKNOWN else ""


def with_unfamiliar(predictions: Predictions, flagged: np.ndarray | None) -> Predictions:
    if flagged is None or len(flagged) != predictions.num_examples:
        return predictions
    earlier = predictions.texts.get(REASON, [""] * len(flagged))
    reasons = [reason or UNFAMILIAR * bool(is_flagged) for reason, is_flagged in zip(earlier, flagged, strict=True)]
    return replace(predictions, texts=predictions.texts | {REASON: reasons})


def refusals_in_words(predictions: Predictions, above_share: float) -> str:
    """Empty unless more than that share of the rows have a reason."""
    reasons = predictions.texts.get(REASON, ())
    counts = Counter(filter(None, reasons))
    if counts.total() <= above_share * len(reasons):
        return ""
    ((reason, count),) = counts.most_common(1)
    which = "For each" if len(counts) == 1 else f"For {count:,} of them"
    remedy = " Raise the recipe's limit on the length." * (reason == WAS_CUT)
    return f"{counts.total():,} of the {len(reasons):,} rows can never be accepted. {which}, {reason}.{remedy}"
