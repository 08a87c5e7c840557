"""Near-duplicates of texts, images and recordings."""

import io
import random

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from PIL import Image, ImageEnhance, ImageOps
from scipy.sparse.csgraph import connected_components
from sklearn.datasets import load_sample_images

from hf_calib.metrics.duplicates import (
    SOUND_RATE,
    UNKNOWN,
    image_fingerprint,
    near_duplicates,
    near_duplicates_after,
    sound_fingerprint,
    text_fingerprint,
)

TICKET = "My card was charged twice for the same purchase yesterday"


def of_texts(*texts):
    return near_duplicates([*map(text_fingerprint, texts)]).tolist()


def sentences(count, seed=0):
    draw = random.Random(seed)
    words = ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(2, 8))) for _ in range(3000)]
    return [" ".join(draw.choices(words, k=12)) for _ in range(count)]


@pytest.mark.parametrize(
    "variant",
    [
        TICKET.upper() + "!!",
        f"{TICKET} [#48213]",
        f"INC0012 2027-01-02 10:33 {TICKET}",
        f"Ticket 101, 5 March: {TICKET}",
        f"{TICKET} $ 12. 50".replace("a", "á"),
        f"Re: {TICKET}",
        f"Hi, {TICKET}. Thanks!",
        TICKET.replace("purchase", "purchse"),
        TICKET.replace(" ", "\n  "),
    ],
)
def test_a_ticket_is_known_again(variant):
    assert of_texts(f"{TICKET} [#7]", "My new card has still not arrived in the post", variant) == [0, 1, 0]


def test_chinese_needs_no_spaces():
    text = "我的银行卡昨天被重复扣款了请帮我查一下"
    assert of_texts(f"{text}48213", f"{text}，谢谢 90177", "我的新卡到现在还没有寄到家里怎么办") == [0, 0, 2]


@pytest.mark.parametrize(
    "pair",
    [
        ("What is the sum of 12 and 35?", "What is the sum of 12 and 36?"),
        ("Answer with a number, and say nothing else. 12 + 35", "Answer with a number, and say nothing else. 12 + 36"),
        ("ticket 1234", "ticket 5678"),
        ("images/validation/000123.jpg", "images/validation/000124.jpg"),
        ("👍", "👎"),
        ("", " "),
    ],
)
def test_numbers_count_where_they_are_the_content(pair):
    assert of_texts(*pair) == [0, 1]


def test_a_shared_prompt_makes_no_duplicates_and_one_ticket_is_no_prompt():
    prompt = " ".join(sentences(6, seed=1))
    assert of_texts(*(f"{prompt} {text}" for text in sentences(200))) == list(range(200))
    assert of_texts(*(f"{TICKET} #{number}" for number in range(200))) == [0] * 200


def test_tickets_with_one_of_several_long_footers_go_by_their_own_words():
    footers, own = [" ".join(sentences(length, seed=length)) for length in (3, 4, 5, 6)], sentences(200)
    texts = [f"{text} {footers[row % 4]}" for row, text in enumerate(own)]
    assert of_texts(*texts, *(f"Re: {text}" for text in texts[:50])) == [*range(200), *range(50)]
    assert of_texts("Card lost #10231", "Card lost #99812") == [0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_what_comparing_all_pairs_finds_in_any_order(seed):
    draw, texts = random.Random(seed), sentences(100, seed)
    for _ in range(300):
        words = draw.choice(texts).split()
        texts.append(" ".join(word for word in words if draw.random() > 0.1))
    prints = [*map(text_fingerprint, texts)]
    sets = [{*each.tolist()} for each in prints]
    similarity = np.array([[len(one & other) / len(one | other) for other in sets] for one in sets])
    found = near_duplicates(prints)
    together = found[:, None] == found
    expected = connected_components(similarity >= 0.7)[1]
    assert not (together & (expected[:, None] != expected)).any()
    assert together[similarity >= 0.7].mean() > 0.97 and together[similarity >= 0.85].all()
    assert np.array_equal((back := near_duplicates(prints[::-1])[::-1])[:, None] == back, together)


def test_later_rows_are_told_from_earlier_ones():
    first, second, third = map(text_fingerprint, sentences(3))
    assert near_duplicates_after([first, UNKNOWN], [second, UNKNOWN, first, third, second]).tolist() == [0, 1, -2, 3, 0]
    assert near_duplicates([]).tolist() == []


def as_jpeg(image):
    image.save(file := io.BytesIO(), "jpeg", quality=60)
    return Image.open(file)


@pytest.mark.parametrize(
    "change",
    [
        as_jpeg,
        ImageOps.mirror,
        lambda image: image.resize((70, 90)),
        lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    ],
    ids=["compressed", "mirrored", "resized", "darker"],
)
def test_an_image_is_known_again(change):
    photos = map(Image.fromarray, load_sample_images().images)
    tiles = [photo.crop((left, 200, left + 128, 328)) for photo in photos for left in range(0, 640, 128)]
    prints = [*map(image_fingerprint, tiles)]
    firsts = near_duplicates([*prints, *(image_fingerprint(change(tile)) for tile in tiles)])
    # The last tile is all but black, so JPEG leaves little of it.
    assert firsts[:19].tolist() == [*range(10), *range(9)]


def test_flat_images_go_by_their_colour():
    flat = [image_fingerprint(Image.new("RGB", (40, 40), colour)) for colour in ("red", "blue", "red")]
    assert near_duplicates(flat).tolist() == [0, 1, 0]


def test_a_recording_is_known_again_and_the_same_word_by_the_same_speaker_is_not(real_data):
    cells = pd.read_parquet(real_data / "spoken_digits" / "train.parquet").audio
    sounds = [soundfile.read(io.BytesIO(cell["bytes"]), dtype="float32")[0] for cell in cells]
    prints = [*map(sound_fingerprint, sounds)]
    assert len({*near_duplicates(prints)}) >= len(sounds) - 2
    changed = (
        soxr.resample(soxr.resample(np.pad(each / 2, 999), SOUND_RATE, 22050), 22050, SOUND_RATE) for each in sounds
    )
    assert (near_duplicates_after(prints, [*map(sound_fingerprint, changed)]) < 0).mean() > 0.95
    assert len(sound_fingerprint(np.zeros(4000, np.float32))) > 0
