"""Find inputs that are nearly the same: texts, images and recordings.

Each input becomes a fingerprint, which is a set of numbers. Two inputs are near-duplicates if those sets have a Jaccard
similarity of 0.7 or more. Runs store fingerprints, so a change to how one is made is a change of format. MinHash only
proposes the pairs to compare, and nothing of it is stored.
"""

import hashlib
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import regex
from PIL import Image
from rensa import RMinHash
from scipy.fft import dctn, rfft
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hf_calib.metrics.texts import words_in
from hf_calib.types import Cell

Fingerprint = np.ndarray  # Of uint32, sorted and without repeats.
UNKNOWN = np.zeros(0, np.uint32)  # It equals nothing, not even itself.
SOUND_RATE, GRID = 8000, 32

_SIMILARITY = 0.7
_BANDS, _BAND_SIZE, _ROWS_AT_ONCE = 24, 5, 10_000  # A pair at that similarity shares a band 99 times in 100.
# What so many of a sample of inputs have, and such a share of it, may be a template or a footer.
_SAMPLE, _FEWEST_SHARING, _COMMON_SHARE = 2000, 10, 0.05
_OWN_SHINGLES, _OWN_SAMPLED_SHINGLES = 15, 4  # Fewer may be a name or a typo.
_LETTERS_FOR_A_NUMBER, _MOST_SHINGLES = 12, 256
_FREQUENCIES, _STRONGEST = 16, 48
_FRAME, _HOP = 256, 64
_ODD_NUMBERS = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F], np.uint64
)
_DIGIT, _WORD = regex.compile(r"\d"), regex.compile(r"[\p{L}\p{M}\p{N}]+")
_LEFT_OUT = regex.compile(r"[\u0300-\u036f]|#\s*\d+")
_SMALL_NUMBER = regex.compile(r"(?<!\S)\d{1,3}[.,;?!]?(?!\S)")
_ARITHMETIC = regex.compile(r"\d\s*[+*×÷=^]\s*\d|(?<!\d)\d{1,3} [-/x] \d{1,3}(?!\d| [-/])")


def row_key(*cells: Cell) -> bytes:
    """Equal for rows that differ only in letter case or spacing."""
    digest = hashlib.blake2b(digest_size=12)
    for cell in cells:
        digest.update(
            cell if isinstance(cell, bytes) else " ".join(str(cell).casefold().split()).encode("utf-8", "replace")
        )
        digest.update(b"\0")
    return digest.digest()


def exact_fingerprint(*cells: Cell) -> Fingerprint:
    """One that only the same cells have, but for letter case and spacing."""
    return np.unique(np.frombuffer(row_key(*cells), "<u4"))


def text_fingerprint(text: str) -> Fingerprint:
    """The text's runs of five letters, without accents, punctuation or any word that has a digit.

    Numbers do count in arithmetic, and where there are few letters for each. One after `#` never does.
    """
    plain = _LEFT_OUT.sub("", unicodedata.normalize("NFKD", text).casefold())
    words = words_in(plain)
    letters = " ".join(_WORD.findall(" ".join(word for word in words if not _DIGIT.search(word))))
    fewest = _LETTERS_FOR_A_NUMBER * max(1, len(_SMALL_NUMBER.findall(plain)))
    if len(words) < 2 or len(letters) < fewest or _ARITHMETIC.search(plain):
        return exact_fingerprint(" ".join(_WORD.findall(" ".join(words))) or text) if text.strip() else UNKNOWN
    codes = np.frombuffer(f" {letters} ".encode("utf-32-le"), "<u4").astype(np.uint64)
    shingles = np.convolve(codes, _ODD_NUMBERS, "valid")
    hashes = ((shingles ^ (shingles >> 29)) * _ODD_NUMBERS[0] >> 32).astype(np.uint32)
    return np.unique(hashes)[:_MOST_SHINGLES].copy()  # The least hashes are a sample that similar texts share.


def image_fingerprint(image: Image.Image) -> Fingerprint:
    """It outlasts resizing, compression, a change of brightness, and mirroring."""
    small = image.resize((GRID, GRID), Image.Resampling.BICUBIC, reducing_gap=3)
    strongest = _strongest_frequencies(np.asarray(small.convert("L"), np.float64), may_be_mirrored=True)
    return strongest if len(strongest) else exact_fingerprint(small.tobytes())


def sound_fingerprint(samples: np.ndarray) -> Fingerprint:
    """Of one channel at `SOUND_RATE`. It outlasts another volume or codec, and silence at either end."""
    energy = np.cumsum(samples**2, dtype=np.float64)
    start, end = np.searchsorted(energy, np.array([0.01, 0.99]) * energy.max(initial=0))
    if end - start < _FRAME:
        return exact_fingerprint(samples.tobytes())
    frames = np.lib.stride_tricks.sliding_window_view(samples[start:end], _FRAME)[::_HOP]
    power = np.abs(rfft(frames * np.hanning(_FRAME))[:, : 7 * _FRAME // 16]) ** 2  # Codecs cut the highest tones.
    spectrogram = Image.fromarray(np.log(power + 1e-3 * power.max()).astype(np.float32))
    return _strongest_frequencies(np.asarray(spectrogram.resize((GRID, GRID)), np.float64), may_be_mirrored=False)


def _strongest_frequencies(grid: np.ndarray, may_be_mirrored: bool) -> Fingerprint:
    """The place and sign of the largest coefficients of a cosine transform. A flat grid has none."""
    waves = dctn(grid, norm="ortho")[:_FREQUENCIES, :_FREQUENCIES]
    waves *= np.hypot(*np.indices(waves.shape)) ** 0.7  # Or else the slowest waves would win in every picture.
    if may_be_mirrored:
        waves[:, 1::2] = np.abs(waves[:, 1::2])  # Mirroring changes the signs of just these.
    places = np.argsort(-np.abs(waves).round(6), axis=None, kind="stable")[:_STRONGEST]
    places = places[np.abs(waves.flat[places]) > 1e-3]
    return np.sort(2 * places + (waves.flat[places] > 0)).astype(np.uint32)


def first_equals(keys: Iterable[Hashable | None]) -> np.ndarray:
    """For each row, the number of the first with the same key. None equals nothing."""
    firsts: dict[Hashable, int] = {}
    return np.array([row if key is None else firsts.setdefault(key, row) for row, key in enumerate(keys)], int)


def linked(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` rows, the number of the first that a chain of `[2, links]` pairs leads to."""
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(count, count))
    return first_equals(connected_components(graph, directed=False)[1].tolist())


def near_duplicates(fingerprints: Sequence[Fingerprint]) -> np.ndarray:
    """For each row, the number of the first that is nearly the same, or is so by way of other rows.

    Which rows go together does not depend on their order.
    """
    keys = [hashlib.blake2b(each.tobytes(), digest_size=8).digest() if len(each) else None for each in fingerprints]
    copies = first_equals(keys)
    distinct = np.array(sorted((row for row in np.unique(copies) if keys[row]), key=lambda row: keys[row] or b""), int)
    pairs = distinct[_similar_pairs([fingerprints[row] for row in distinct])]
    return linked(len(copies), np.column_stack([pairs, [np.arange(len(copies)), copies]]))


def near_duplicates_after(earlier: Sequence[Fingerprint], later: Sequence[Fingerprint]) -> np.ndarray:
    """`near_duplicates` for the `later` rows. It is negative for one that is nearly the same as an `earlier` one."""
    return near_duplicates([*earlier, *later])[len(earlier) :] - len(earlier)


def _without_common(fingerprints: list[Fingerprint], share: float) -> list[Fingerprint]:
    """Each without the numbers that more than that share of them have."""
    sample = fingerprints[:_SAMPLE]
    values, counts = np.unique(np.concatenate(sample), return_counts=True)
    common = values[(counts > share * len(sample)) & (counts >= _FEWEST_SHARING)]
    return [each[~_is_in(each, common)] for each in fingerprints] if len(common) else fingerprints


def _similar_pairs(fingerprints: list[Fingerprint]) -> np.ndarray:
    """`[2, pairs]`. A prompt that most inputs have, or a footer that some do, does not make two of them alike."""
    if (count := len(fingerprints)) < 2:
        return np.zeros((2, 0), int)
    stripped = _without_common(fingerprints, 0.5)
    wholes = [rest if len(rest) else whole for rest, whole in zip(stripped, fingerprints, strict=True)]
    own = _without_common(wholes, _COMMON_SHARE)
    enough = [_OWN_SAMPLED_SHINGLES if len(each) == _MOST_SHINGLES else _OWN_SHINGLES for each in fingerprints]
    has_own = np.array([*map(len, own)]) >= enough

    def are_similar(first: int, second: int) -> bool:
        shared = _is_in(wholes[first], wholes[second]).sum()
        if shared < _SIMILARITY * (len(wholes[first]) + len(wholes[second]) - shared):
            return False
        fewer = max(1, min(len(own[first]), len(own[second])))
        return not (has_own[first] or has_own[second]) or _is_in(own[first], own[second]).sum() >= fewer / 2

    # Rows that are mostly a template crowd the same bands, so their twins are also sought by the rest.
    templated = np.array([row for row in np.flatnonzero(has_own) if len(own[row]) < len(wholes[row]) / 2], int)
    proposed = np.hstack([_proposed_pairs(wholes), templated[_proposed_pairs([own[row] for row in templated])]])
    pairs = np.array(np.divmod(np.unique(proposed[0] * count + proposed[1]), count))
    return pairs[:, np.array([are_similar(*pair) for pair in pairs.T.tolist()], bool)]


def _proposed_pairs(fingerprints: list[Fingerprint]) -> np.ndarray:
    """`[2, pairs]`. In each band a row is paired with one neighbour, so crowds of copies stay cheap."""
    starts, pairs = range(0, len(fingerprints), _ROWS_AT_ONCE), [np.zeros((2, 0), int)]
    keys = [_band_keys(fingerprints[start : start + _ROWS_AT_ONCE]) for start in starts]
    bands = np.concatenate(keys).T if keys else ()
    for number, band in enumerate(bands):
        order = np.lexsort((bands[number - 1], band))  # Rows that share a second band lie side by side.
        places = np.flatnonzero(np.diff(band[order]) == 0)
        pairs.append(np.sort([order[places], order[places + 1]], axis=0))
    return np.hstack(pairs)


def _band_keys(fingerprints: list[Fingerprint]) -> np.ndarray:
    """`[rows, bands]`: a hash of each band of a row's MinHash signature."""
    values, offsets = np.concatenate(fingerprints), np.cumsum([0, *map(len, fingerprints)], dtype=np.uint64)
    signatures = RMinHash.digest_matrix_from_flat_token_hashes(
        values * _ODD_NUMBERS[0], offsets, _BANDS * _BAND_SIZE, seed=0
    )
    return np.array(signatures.to_rows(), np.uint64).reshape(-1, _BANDS, _BAND_SIZE) @ _ODD_NUMBERS


def _is_in(values: Fingerprint, others: Fingerprint) -> np.ndarray:
    """As `np.isin`, but several times as fast on short, sorted arrays."""
    return others.searchsorted(values, "right") > others.searchsorted(values)
