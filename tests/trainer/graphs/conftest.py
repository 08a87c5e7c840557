from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from tests.pretend_cuda import pretend_cuda


@pytest.fixture
def cuda(monkeypatch):
    """The GPU under `make gpu`, and otherwise its stand-in. `counts` has its replays."""
    if not torch.cuda.is_available():
        with pretend_cuda() as pretended:
            yield pretended
        return
    counts, replay = Counter(), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: counts.update(["replays"]) or replay(graph))
    yield SimpleNamespace(counts=counts)
