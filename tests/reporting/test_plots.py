from pathlib import Path

import pytest

import hf_calib
from hf_calib.reporting import plots

TRAINING = [{"step": 1, "loss": 3.0, "nll": 2.5}, {"step": 2, "loss": 2.0, "nll": 1.5}]
VALIDATION = {"step": 2, "eval_loss": 2.2, "eval_nll": 1.7, "eval_accuracy": 0.4, "eval_confidence": 0.6}
TRAINING_LINES = {"training loss": [[1, 3.0], [2, 2.0]], "training NLL": [[1, 2.5], [2, 1.5]]}


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (TRAINING, [TRAINING_LINES]),
        (
            [*TRAINING, VALIDATION],
            [
                TRAINING_LINES | {"validation loss": [[2, 2.2]], "validation NLL": [[2, 1.7]]},
                {"validation accuracy": [[2, 0.4]], "validation confidence": [[2, 0.6]]},
            ],
        ),
    ],
)
def test_training_curves_show_what_was_logged_and_no_empty_panel(monkeypatch, history, expected):
    monkeypatch.setattr(plots, "png", lambda figure: figure)
    panels = [figure.axes[0] for figure in plots.training_curves(history)]
    assert [{line.get_label(): line.get_xydata().tolist() for line in axes.lines} for axes in panels] == expected


@pytest.mark.parametrize(("run", "expected"), [("classes", "confidence"), ("tags", "p_correct")])
def test_a_reports_figure_names_what_it_shows(run, expected):
    figure = hf_calib.report(Path(__file__).parents[1] / "fixtures" / "release_3" / run).figure()
    assert figure.axes[-1].get_xlabel() == expected
