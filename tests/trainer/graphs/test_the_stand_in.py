"""The stand-in for a GPU catches each way in which a replay can go wrong. Each fault is planted here, and must show."""

import numpy as np
import pytest
import torch

from hf_calib.trainer.graphs.capture import GraphPool, NotReplayable
from hf_calib.trainer.graphs.replay import Replay
from hf_calib.trainer.objectives.tokens import TokenObjective
from tests.pretend_cuda import pretend_cuda
from tests.trainer.graphs.runs import assert_same, outcome, trainer_for

CPU = torch.device("cpu")
RAMP = {"smoothing_schedule": "linear", "label_smoothing_factor": 0.5, "max_steps": 12}


@pytest.fixture
def cuda():
    with pretend_cuda() as pretended:
        yield pretended


@pytest.mark.parametrize("fault", [None, "ε", "count", "mask"])
def test_a_value_that_is_baked_in_gives_other_weights(tmp_path, cuda, monkeypatch, fault):
    expected, captured = outcome(trainer_for(tmp_path, "t5", cuda_graphs=False, **RAMP)), {}
    call, terms = Replay.__call__, TokenObjective.terms

    def noting_call(replay, batch, step, scale):
        captured.update(step=step, mask=replay.padding(batch)["attention_mask"])
        return call(replay, batch, step, scale)

    def faulty_terms(objective, model, batch, step):
        """It takes one thing from the host's copy of the step, which is right for the step that is captured."""
        if captured and fault == "ε":
            step = step._replace(smoothing=step.smoothing * 0 + captured["step"].smoothing)
        elif captured and fault == "count":
            step = step._replace(targets=captured["step"].targets)
        elif captured and fault == "mask":
            batch = batch | {"attention_mask": captured["mask"]}
        return terms(objective, model, batch, step)

    monkeypatch.setattr(Replay, "__call__", noting_call)
    monkeypatch.setattr(TokenObjective, "terms", faulty_terms)
    found = outcome(trainer_for(tmp_path, "t5", cuda_graphs=True, **RAMP))
    if fault is None:
        assert_same(found, expected)
    else:
        with pytest.raises(AssertionError, match="not close"):
            assert_same(found, expected, tolerance=1e-4)


def test_a_draw_on_the_device_is_new_in_each_replay_and_one_on_the_host_is_not(cuda):
    drawn, generator = torch.zeros(2), np.random.default_rng(0)
    graph = GraphPool(CPU).capture(lambda: (drawn[0].uniform_(), drawn[1].fill_(generator.random())))
    assert drawn.tolist() == [0, 0]  # A capture runs nothing.
    first, second = (graph.replay() or drawn.tolist() for _ in range(2))
    assert first[0] != second[0] and first[1] == second[1] != 0


@pytest.mark.parametrize(
    "read",
    [
        lambda values: values.sum().item(),
        lambda values: bool(values.any()),
        lambda values: values.tolist(),
        lambda values: values.cpu(),
        lambda values: values.nonzero(),
        lambda values: values[values > 0],
        lambda values: values.unique(),
        lambda values: torch.equal(values, values),
        lambda values: torch.tensor([1.0], device=values.device),
    ],
)
def test_any_wait_for_the_device_is_refused(cuda, read):
    with pytest.raises(NotReplayable, match="waits for the GPU"):
        GraphPool(CPU).capture(lambda: read(torch.ones(3)))


def test_a_tensor_that_a_capture_made_does_not_outlast_another_graph(cuda):
    pool, kept = GraphPool(CPU), []
    first, second = (pool.capture(lambda: kept.append(torch.ones(1) + 1)) for _ in range(2))
    first.replay()
    assert kept[0].item() == 2
    second.replay()
    assert kept[0].isnan()
