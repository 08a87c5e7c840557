import os
import random
from pathlib import Path

import pytest
import torch

# The suite runs one worker a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("HF_CALIB_DATA")
    if not folder:
        pytest.skip("HF_CALIB_DATA does not name the folder of real data")
    return Path(folder).resolve()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A loopback Hub that this process and its children talk to, with a dummy token and no stored one."""
    from huggingface_hub import constants

    from tests.hub_server import TOKEN, Hub

    server = Hub()
    environment = {
        "HF_ENDPOINT": server.url,
        "HF_TOKEN": TOKEN,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HOME": str(tmp_path / "hf_home"),
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": server.url,
        "HF_HUB_DISABLE_XET": True,
        "HF_TOKEN_PATH": str(tmp_path / "none"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.shutdown()
    server.server_close()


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
    from tests import tiny

    def save(family):
        for part in (tiny.model(family), tiny.tokenizer()):
            part.save_pretrained(tmp_path / family)
        return tmp_path / family

    return save
