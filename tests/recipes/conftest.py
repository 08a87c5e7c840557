import random

import pytest

from tests import tiny


@pytest.fixture
def corpus(tmp_path):
    """Aligned files of a made-up language pair, in which each letter translates to the next."""
    draw, letters = random.Random(0), "abcdefg"
    for split, count in (("train", 200), ("val", 12), ("test", 9)):
        rows = [[draw.randrange(6) for _ in range(draw.randint(4, 6))] for _ in range(count)]
        for side, step in (("en", 0), ("de", 1)):
            (tmp_path / f"{split}.{side}").write_text(
                "".join(" ".join(letters[at + step] for at in row) + "\n" for row in rows)
            )
    return tmp_path


@pytest.fixture
def saved_model(tmp_path):
    def save(family):
        for part in (tiny.model(family), tiny.tokenizer()):
            part.save_pretrained(tmp_path / family)
        return tmp_path / family

    return save
