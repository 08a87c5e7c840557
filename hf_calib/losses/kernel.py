"""The Triton kernel: one program for each row of a tile of products `hidden @ weight.T`.

A first walk along the row keeps running sums against the largest logit so far. With `m` that peak and `e = exp(z − m)`:

    total = Σ e        spread = Σ e·(z − m)        squares = Σ e²

When the peak rises by `d`, `total` shrinks by `exp(−d)`, `squares` by its square, and `spread` first loses `total·d`.
For training, a second walk replaces each product by the loss's gradient with respect to it. For evaluation there is
none, and the sums give the scores.

Only `accelerated.py` imports this, and only where Triton is installed.
"""

import triton
import triton.language as tl

from hf_calib.losses.smoothing import RULED_OUT

_RULED_OUT = tl.constexpr(RULED_OUT)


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
    bias: tl.tensor,
    offset: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    SHIFTS: tl.constexpr,
    CAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `LinearHead` defines them, and their derivative with respect to the product."""
    logits = tl.load(row + columns, mask=inside, other=0.0).to(tl.float32)
    if SHIFTS:
        logits += tl.load(bias + columns, mask=inside, other=0.0)
    logits *= scale
    slopes = scale
    if CAPS:
        squashed = _tanh(logits / cap)
        logits, slopes = cap * squashed, scale * (1 - squashed * squashed)
    if SHIFTS:
        logits += tl.load(offset + columns, mask=inside, other=0.0)
    return tl.where(~inside | (logits < _RULED_OUT), _RULED_OUT, logits), slopes


@triton.jit(do_not_specialize=["figure_stride"])
def row_kernel(
    products: tl.tensor,
    row_stride: tl.tensor,
    num_classes: tl.tensor,
    labels: tl.tensor,
    prior: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    gradient_scale: tl.tensor,
    figures: tl.tensor,
    figure_stride: tl.tensor,
    predicted: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    SHIFTS: tl.constexpr,
    CAPS: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`figures` has a line each for loss and NLL and, without `GRADIENT`, for confidence, Brier score and entropy."""
    number = tl.program_id(0).to(tl.int64)  # A tile can hold more than 2³¹ values.
    row, label = products + number * row_stride, tl.load(labels + number)

    peak = tl.full((), _RULED_OUT, tl.float32)
    total, spread, squares = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    best, under_prior = tl.zeros((), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, num_classes, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < num_classes
        logits, _ = _logits_and_slopes(row, bias, offset, columns, inside, scale, cap, SHIFTS, CAPS)
        under_prior += logits * tl.load(prior + columns, mask=inside, other=0.0)
        new_peak = tl.maximum(peak, tl.max(logits))
        shrink, exponentials = tl.exp(peak - new_peak), tl.where(inside, tl.exp(logits - new_peak), 0.0)
        if not GRADIENT:
            first_at_peak = tl.min(tl.where(logits == new_peak, columns, num_classes))
            best = tl.where(new_peak > peak, first_at_peak, best)
            spread = shrink * (spread + total * (peak - new_peak)) + tl.sum(exponentials * (logits - new_peak))
            squares = shrink * shrink * squares + tl.sum(exponentials * exponentials)
        peak, total = new_peak, shrink * total + tl.sum(exponentials)

    at_label, _ = _logits_and_slopes(row, bias, offset, label, label >= 0, scale, cap, SHIFTS, CAPS)
    # Subtracting from the peak first keeps the digits of a small loss under large logits.
    log_total = tl.log(total)
    nll, toward_prior = (peak - at_label) + log_total, (peak - tl.sum(under_prior)) + log_total
    tl.store(figures + number, (1 - smoothing) * nll + smoothing * toward_prior)
    tl.store(figures + figure_stride + number, nll)

    if GRADIENT:
        tl.debug_barrier()  # Every thread has read the label's product before one of them replaces it.
        factor = tl.load(gradient_scale)
        for start in range(0, num_classes, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < num_classes
            logits, slopes = _logits_and_slopes(row, bias, offset, columns, inside, scale, cap, SHIFTS, CAPS)
            target = smoothing * tl.load(prior + columns, mask=inside, other=0.0)
            target += tl.where(columns == label, 1 - smoothing, 0.0)
            gradient = (tl.exp(logits - peak) / total - target) * slopes * factor
            tl.store(row + columns, gradient.to(products.dtype.element_ty), mask=inside)
    else:
        brier = squares / (total * total) - 2 * tl.exp(-nll) + 1
        tl.store(figures + 2 * figure_stride + number, 1 / total)
        tl.store(figures + 3 * figure_stride + number, tl.maximum(brier, 0.0, propagate_nan=tl.PropagateNan.ALL))
        tl.store(figures + 4 * figure_stride + number, log_total - spread / total)
        tl.store(predicted + number, best.to(tl.int64))
