"""The Triton kernels: one program for each row, or each pair of rows, of a tile of products `hidden @ weight.T`.

A first walk along the row sums `e = exp(z − m)`, where `m` is the label's logit. That is known at the start, so each
thread keeps sums of its own, and no loop holds a reduction. Only a row whose peak lies far above its label, where the
sum could overflow, is summed again with `m` at the peak.

For training, a second walk replaces each product by the loss's gradient with respect to it. For evaluation, it sums
the scores from `p = e / Σ e`.

A row is `width` long, and so are the vectors beside it. The columns from `num_classes` on are padding: they count as
ruled out, and get a gradient of zero.

Only `accelerated.py` imports this, and only where Triton is installed.
"""

import triton
import triton.language as tl

from hf_calib.losses.smoothing import RULED_OUT

_RULED_OUT = tl.constexpr(RULED_OUT)
_LARGEST_EXPONENT = tl.constexpr(60.0)  # float32 holds a sum of 10¹² such terms.


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the quotient loses digits, which a large cap would magnify.
    decay, square = tl.exp(-2 * tl.abs(x)), tl.minimum(tl.abs(x), 1.0) * tl.minimum(tl.abs(x), 1.0)
    quotient = (1 - decay) / (1 + decay)
    series = x * (1 - square * (1 / 3 - square * (2 / 15)))
    return tl.where(square < 0.01, series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def _logits_and_slopes(
    row: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    num_classes: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """As `LinearHead` defines them, and their derivative with respect to the product."""
    inside = columns < width  # A mask that ends at an odd `num_classes` would rule out vector loads.
    logits = tl.load(row + columns, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        logits += tl.load(bias + columns, mask=inside, other=0.0)
    logits *= scale
    slopes = scale
    if cap is not None:
        squashed = _tanh(logits / cap)
        logits, slopes = cap * squashed, scale * (1 - squashed * squashed)
    if offset is not None:
        logits += tl.load(offset + columns, mask=inside, other=0.0)
    return tl.where((columns >= num_classes) | (logits < _RULED_OUT), _RULED_OUT, logits), slopes


@triton.jit
def _summed(
    row: tl.tensor,
    label: tl.tensor,
    epsilon: tl.tensor,
    prior: tl.tensor,
    width: tl.tensor,
    num_classes: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first walk: the label loss, the NLL, `m`, `1 / Σ e` and the peak."""
    at_label, _ = _logits_and_slopes(row, tl.maximum(label, 0), width, num_classes, bias, offset, scale, cap)
    totals, under_prior = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    peaks = tl.full((BLOCK,), _RULED_OUT, tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits, _slopes = _logits_and_slopes(row, columns, width, num_classes, bias, offset, scale, cap)
        # Measuring from the label's logit keeps the digits of a small loss under large logits.
        totals += tl.exp(tl.minimum(logits - at_label, _LARGEST_EXPONENT, propagate_nan=tl.PropagateNan.ALL))
        under_prior += logits * tl.load(prior + columns, mask=columns < width, other=0.0)
        peaks = tl.maximum(peaks, logits)
    shift, peak, total = at_label, tl.max(peaks), tl.sum(totals)
    if peak - at_label > _LARGEST_EXPONENT:
        again = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits, _slopes = _logits_and_slopes(row, columns, width, num_classes, bias, offset, scale, cap)
            again += tl.exp(logits - peak)
        shift, total = peak, tl.sum(again)

    log_total = tl.log(total)
    nll, toward_prior = (shift - at_label) + log_total, (shift - tl.sum(under_prior)) + log_total
    return (1 - epsilon) * nll + epsilon * toward_prior, nll, shift, 1 / total, peak


@triton.jit
def _target(columns: tl.tensor, label: tl.tensor, epsilon: tl.tensor, prior: tl.tensor, width: tl.tensor) -> tl.tensor:
    smoothed = epsilon * tl.load(prior + columns, mask=columns < width, other=0.0)
    return smoothed + tl.where(columns == label, 1 - epsilon, 0.0)


@triton.jit(do_not_specialize=["figure_stride"])
def row_kernel(
    products: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    num_classes: tl.tensor,
    labels: tl.tensor,
    prior: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    smoothing: tl.tensor,
    gradient_scale: tl.tensor,
    figures: tl.tensor,
    figure_stride: tl.tensor,
    predicted: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`figures` has a line each for loss and NLL and, without `GRADIENT`, for confidence, Brier score and entropy.

    `bias`, `offset` and `cap` may be None. `smoothing` and `gradient_scale` are read from memory, so that a CUDA graph
    does not hold their values. A row with a negative label gets no loss and no gradient.
    """
    number = tl.program_id(0).to(tl.int64)  # A tile can hold more than 2³¹ values.
    row, label, epsilon = products + number * row_stride, tl.load(labels + number), tl.load(smoothing)
    loss, nll, shift, share, peak = _summed(
        row, label, epsilon, prior, width, num_classes, bias, offset, scale, cap, BLOCK
    )
    tl.store(figures + number, tl.where(label >= 0, loss, 0.0))
    tl.store(figures + figure_stride + number, tl.where(label >= 0, nll, 0.0))

    if GRADIENT:
        tl.debug_barrier()  # Every thread has read the label's product before one of them replaces it.
        factor = tl.where(label >= 0, tl.load(gradient_scale), 0.0)
        blocks = tl.cdiv(width, BLOCK)
        for block in range(blocks):
            # Backwards, since the end of the row is still in the cache.
            columns = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            logits, slopes = _logits_and_slopes(row, columns, width, num_classes, bias, offset, scale, cap)
            target = _target(columns, label, epsilon, prior, width)
            gradient = (tl.exp(logits - shift) * share - target) * slopes * factor
            tl.store(row + columns, gradient.to(products.dtype.element_ty), mask=columns < width)
    else:
        # From the peak, since the entropy would lose digits to a label that is far below it.
        sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        spread, first_at_peak = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32) + (num_classes - 1)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits, _slopes = _logits_and_slopes(row, columns, width, num_classes, bias, offset, scale, cap)
            exponentials = tl.exp(logits - peak)
            sums += exponentials
            squares += exponentials * exponentials
            spread += exponentials * (logits - peak)
            first_at_peak = tl.where(logits == peak, tl.minimum(first_at_peak, columns), first_at_peak)
        confidence = 1 / tl.sum(sums)
        brier = tl.sum(squares) * confidence * confidence - 2 * tl.exp(-nll) + 1
        tl.store(figures + 2 * figure_stride + number, confidence)
        tl.store(figures + 3 * figure_stride + number, tl.maximum(brier, 0.0, propagate_nan=tl.PropagateNan.ALL))
        tl.store(figures + 4 * figure_stride + number, -tl.log(confidence) - tl.sum(spread) * confidence)
        tl.store(predicted + number, tl.min(first_at_peak).to(tl.int64))


@triton.jit(do_not_specialize=["figure_stride"])
def pair_kernel(
    products: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    num_classes: tl.tensor,
    labels: tl.tensor,
    prior: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    smoothing: tl.tensor,
    gradient_scale: tl.tensor,
    figures: tl.tensor,
    figure_stride: tl.tensor,
    rdrop_weight: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `row_kernel`, for the rows `a` and `b` of one target in two dropout passes. `divergences.py` has the formulas.

    `figures` has a line each for the loss, the NLL, the label loss and the consistency loss.
    """
    number = 2 * tl.program_id(0).to(tl.int64)
    a, label, epsilon = products + number * row_stride, tl.load(labels + number), tl.load(smoothing)
    b = a + row_stride
    loss_a, nll_a, shift_a, share_a, _ = _summed(
        a, label, epsilon, prior, width, num_classes, bias, offset, scale, cap, BLOCK
    )
    loss_b, nll_b, shift_b, share_b, _ = _summed(
        b, label, epsilon, prior, width, num_classes, bias, offset, scale, cap, BLOCK
    )

    gaps_a, gaps_b = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits_a, _slopes = _logits_and_slopes(a, columns, width, num_classes, bias, offset, scale, cap)
        logits_b, _slopes = _logits_and_slopes(b, columns, width, num_classes, bias, offset, scale, cap)
        gaps_a += tl.exp(logits_a - shift_a) * share_a * (logits_a - logits_b)
        gaps_b += tl.exp(logits_b - shift_b) * share_b * (logits_a - logits_b)
    mean_gap_a, mean_gap_b = tl.sum(gaps_a), tl.sum(gaps_b)

    both, consistency = tl.arange(0, 2), (mean_gap_a - mean_gap_b) / 2
    label_loss, places = tl.where(both == 0, loss_a, loss_b), figures + number + both
    tl.store(places, tl.where(label >= 0, label_loss + rdrop_weight * consistency, 0.0))
    tl.store(places + figure_stride, tl.where(label >= 0, tl.where(both == 0, nll_a, nll_b), 0.0))
    tl.store(places + 2 * figure_stride, tl.where(label >= 0, label_loss, 0.0))
    tl.store(places + 3 * figure_stride, tl.where(label >= 0, consistency, 0.0))

    if GRADIENT:
        tl.debug_barrier()
        factor = tl.where(label >= 0, tl.load(gradient_scale), 0.0)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits_a, slopes_a = _logits_and_slopes(a, columns, width, num_classes, bias, offset, scale, cap)
            logits_b, slopes_b = _logits_and_slopes(b, columns, width, num_classes, bias, offset, scale, cap)
            p_a, p_b = tl.exp(logits_a - shift_a) * share_a, tl.exp(logits_b - shift_b) * share_b
            gap, target = logits_a - logits_b, _target(columns, label, epsilon, prior, width)
            of_a = (p_a - target + rdrop_weight * (p_a * (gap - mean_gap_a) + p_a - p_b)) * slopes_a * factor
            of_b = (p_b - target - rdrop_weight * (p_b * (gap - mean_gap_b) + p_a - p_b)) * slopes_b * factor
            tl.store(a + columns, of_a.to(products.dtype.element_ty), mask=columns < width)
            tl.store(b + columns, of_b.to(products.dtype.element_ty), mask=columns < width)
