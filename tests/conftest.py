import gc
import json
import os
import random
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

# The suite runs one worker a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# CUDA reads this when it is first used. The tests' pretend devices must not meet a real one.
if not os.environ.get("HF_CALIB_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Drawing takes half of a tiny run's time. So a figure is always built, but drawn only under the mark `draws`."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("draws"):
            patch.setattr(Figure, "savefig", lambda _, file, **options: Image.new("L", (1, 1)).save(file, "png"))
        return (yield)


@pytest.fixture(autouse=True, scope="module")
def imports_are_left_out_of_collections():
    """Every training collects garbage, and would walk through all that is imported each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def float32_products_are_exact():
    """On a GPU, arguments that ask for `torch_compile` turn TF32 on for the rest of the process."""
    if torch.cuda.is_available():
        from transformers.utils import enable_tf32

        enable_tf32(False)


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
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hf_cache"),
        "HF_HUB_DISABLE_XET": True,
        "HF_TOKEN_PATH": str(tmp_path / "none"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.shutdown()
    server.server_close()


def write_corpus(folder):
    """Aligned files of a made-up language pair, in which each letter translates to the next."""
    draw, letters = random.Random(0), "abcdefg"
    for split, count in (("train", 200), ("val", 12), ("test", 9)):
        rows = [[draw.randrange(6) for _ in range(draw.randint(4, 6))] for _ in range(count)]
        for side, step in (("en", 0), ("de", 1)):
            (folder / f"{split}.{side}").write_text(
                "".join(" ".join(letters[at + step] for at in row) + "\n" for row in rows)
            )


@pytest.fixture
def corpus(tmp_path):
    write_corpus(tmp_path)
    return tmp_path


@pytest.fixture
def saved_model(tmp_path):
    from tests import tiny

    def save(family):
        for part in (tiny.model(family), tiny.tokenizer()):
            part.save_pretrained(tmp_path / family)
        return tmp_path / family

    return save


@pytest.fixture
def run(capsys):
    """A command's JSON."""
    from hf_calib.cli import main

    def as_json(*words):
        capsys.readouterr()
        main([*map(str, words), "--json"])
        return json.loads(capsys.readouterr().out)

    return as_json


@pytest.fixture
def say(capsys):
    """A command's text, on one line."""
    from hf_calib.cli import main

    def as_text(*words):
        capsys.readouterr()
        main(list(map(str, words)))
        return " ".join(capsys.readouterr().out.split())

    return as_text


@pytest.fixture(scope="session")
def tickets(tmp_path_factory):
    """Made-up tickets whose first letter mostly gives their class, and a tiny model to train on them."""
    from tests import tiny

    folder, draw = tmp_path_factory.mktemp("tickets"), random.Random(0)
    for split, count in (("train", 300), ("validation", 600), ("test", 300)):
        lines = ["text,label,urgent,team"]
        for _ in range(count):
            letters = [draw.choice("abcdef"), *(draw.choice("klmnopqr") for _ in range(draw.randint(1, 5)))]
            truth = "abcdef".index(letters[0]) % 3 if letters[0] < "d" or draw.random() < 0.5 else draw.randrange(3)
            names = (["billing", "login", "refund"][truth], ["yes", "no", "no"][truth], draw.choice(["north", "south"]))
            lines.append(",".join([" ".join(letters), *names]))
        (folder / f"{split}.csv").write_text("\n".join(lines) + "\n")
    for part in (tiny.model("bert", "SequenceClassification"), tiny.tokenizer()):
        part.save_pretrained(folder / "base")
    return folder


@pytest.fixture
def classify(tickets, tmp_path):
    """Train on the tickets."""
    from hf_calib.cli import main

    def train(flags="", name="run", without=""):
        files = " ".join(f"--{split}_file {tickets}/{split}.csv" for split in ("train", "validation", "test"))
        quick = "--use_cpu --disable_tqdm --save_strategy no --eval_strategy no --per_device_eval_batch_size 300"
        usual = (
            f"--model_name_or_path {tickets}/base --learning_rate 0.02 --max_steps 40 --output_dir {tmp_path / name}"
        )
        main(f"classify-text {files} {quick.replace(without, '')} {usual} {flags}".split())
        return tmp_path / name

    return train
