"""Which rows share a batch."""

from collections.abc import Sequence

import numpy as np

_MOST_SHAPES_TO_MERGE = 256


def in_batches(order: np.ndarray, batch_size: int) -> list[list[int]]:
    return [order[start : start + batch_size].tolist() for start in range(0, len(order), batch_size)]


def within_budget(lengths: Sequence[int], most_rows: int, most_tokens: float) -> list[list[int]]:
    """Batches of rows of like length, shortest first. Padding counts, and a row beyond the budget stands alone."""
    batches: list[list[int]] = []
    for number in np.argsort(lengths, kind="stable").tolist():
        if not batches or len(batches[-1]) == most_rows or (len(batches[-1]) + 1) * lengths[number] > most_tokens:
            batches.append([])
        batches[-1].append(number)
    return batches


def by_length(lengths: np.ndarray, tie_breaks: np.ndarray | None = None) -> np.ndarray:
    """Row numbers, longest first, so that running out of memory happens at once.

    With two sides, the target length runs down and up in turn within each source length. Neighbours then stay alike
    on both sides where the source length changes.
    """
    source, target = lengths[:, 0], lengths[:, -1]
    turn = np.unique(source, return_inverse=True)[1] % 2
    ties = np.arange(len(lengths)) if tie_breaks is None else tie_breaks
    return np.lexsort((ties, np.where(turn, target, -target), -source))


class TokenBudget:
    """Batches of rows of like length. Each holds at most `max_tokens`, counting both sides and their padding.

    A row that is longer than the budget gets a batch of its own. The cuts depend on the lengths alone, so every epoch
    has the same number of batches, which the learning-rate schedule and resuming rely on.
    """

    def __init__(self, lengths: np.ndarray, max_tokens: int, seed: int, multiple: int = 1) -> None:
        self.lengths, self.seed = -(-lengths // multiple) * multiple, seed
        self.oversized_rows = int((self.lengths.sum(1) > max_tokens).sum())
        self._cuts: list[int] = []
        start, widths = 0, [0] * lengths.shape[1]
        for position, row in enumerate(self.lengths[by_length(self.lengths)].tolist()):
            widths = list(map(max, widths, row))
            if position > start and sum(widths) * (position - start + 1) > max_tokens:
                self._cuts.append(position)
                start, widths = position, row

    def __len__(self) -> int:
        return len(self._cuts) + 1

    def batches(self, epoch: int) -> list[list[int]]:
        generator = np.random.default_rng([self.seed, epoch])
        batches = np.split(by_length(self.lengths, generator.permutation(len(self.lengths))), self._cuts)
        return [batches[number].tolist() for number in generator.permutation(len(batches))]

    def in_order(self) -> list[list[int]]:
        """The batches unshuffled, with the longest rows first."""
        return [batch.tolist() for batch in np.split(by_length(self.lengths), self._cuts)]

    def shapes(self) -> np.ndarray:
        """For each batch of any epoch: its number of rows, and its length on each side."""
        starts = np.array([0, *self._cuts])
        widths = np.maximum.reduceat(self.lengths[by_length(self.lengths)], starts)
        return np.column_stack([np.diff(starts, append=len(self.lengths)), widths])


def positions_in(shapes: np.ndarray) -> np.ndarray:
    """On all sides, padding included. The last axis holds a batch's rows, and then its length on each side."""
    return shapes[..., 0] * shapes[..., 1:].sum(-1)


def covering_shapes(shapes: np.ndarray, most: int) -> np.ndarray:
    """At most so many shapes, such that each of the batches fits into one with little padding.

    It merges the two shapes that cost the least padding to merge, again and again.
    """
    rounded, step = shapes.copy(), 1
    while len(np.unique(rounded, axis=0)) > _MOST_SHAPES_TO_MERGE:  # Merging takes cubic time.
        step *= 2
        rounded[:, 1:] = np.minimum(-(-shapes[:, 1:] // step) * step, shapes[:, 1:].max(0))
        # Batches of the same lengths now share the larger number of rows.
        kinds = np.unique(rounded[:, 1:], axis=0, return_inverse=True)[1].ravel()
        rows = np.zeros(kinds.max() + 1, shapes.dtype)
        np.maximum.at(rows, kinds, shapes[:, 0])
        rounded[:, 0] = rows[kinds]
    covers, counts = np.unique(rounded, axis=0, return_counts=True)
    while len(covers) > most:
        merged, own = np.maximum(covers[:, None], covers), positions_in(covers) * counts
        costs = (positions_in(merged) * (counts[:, None] + counts) - own[:, None] - own).astype(float)
        np.fill_diagonal(costs, np.inf)
        kept, dropped = np.unravel_index(costs.argmin(), costs.shape)
        covers[kept], counts[kept] = merged[kept, dropped], counts[kept] + counts[dropped]
        covers, counts = np.delete(covers, dropped, axis=0), np.delete(counts, dropped)
    return covers
