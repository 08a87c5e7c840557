"""Seeded properties that should hold for any input."""

import csv
import gzip
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_calib import CalibrationMeter, linear_smoothed_cross_entropy
from hf_calib.calibration.abstention import Abstention
from hf_calib.calibration.record import Calibration, Record
from hf_calib.calibration.repairs import Platt, Repair, Temperature, TopLabel, Vector
from hf_calib.calibration.sets import Sets
from hf_calib.calibration.thresholds import ThresholdRule
from hf_calib.io.files import read_table
from tests.oracles import dense_loss, hard_label_metrics

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
seeds, shares, numbers = st.integers(0, 2**31), st.floats(0.01, 0.99), st.floats(0.1, 10)


@quick
@given(seeds, st.integers(1, 30), st.integers(2, 3000), st.floats(0, 1), st.booleans())
def test_the_fused_loss_equals_the_dense_one(seed, rows, classes, smoothing, has_prior):
    torch.manual_seed(seed)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((rows, 8), (classes, 8), (classes,)))
    labels, prior = torch.randint(classes, (rows,)), torch.rand(classes) if has_prior else None
    labels[1::3] = -100
    fused = linear_smoothed_cross_entropy(hidden, weight, labels, smoothing=smoothing, prior=prior, bias=bias)
    dense = dense_loss(hidden.double() @ weight.double().T + bias, labels, smoothing, prior)
    assert fused.item() == pytest.approx(dense.item(), rel=1e-4, abs=1e-5)
    gradients = (torch.autograd.grad(loss, (hidden, weight, bias)) for loss in (fused, dense))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@quick
@given(seeds, st.lists(st.integers(0, 20), min_size=1, max_size=6).filter(sum))
def test_the_meter_is_the_same_under_any_split_and_merge(seed, sizes):
    torch.manual_seed(seed)
    logits, labels = 3 * torch.randn(sum(sizes), 7, dtype=torch.float64), torch.randint(7, (sum(sizes),))
    meters = [CalibrationMeter(), CalibrationMeter()]
    for number, batch in enumerate(zip(logits.split(sizes), labels.split(sizes), strict=True)):
        meters[number % 2].update(*batch)
    assert meters[1].merge(meters[0]).compute() == pytest.approx(hard_label_metrics(logits, labels))


repairs = st.one_of(
    st.builds(Repair),
    st.builds(Temperature, numbers, st.sampled_from(["nll", "confidence"])),
    st.builds(Platt, numbers, numbers),
    st.builds(Vector, st.lists(numbers), st.lists(numbers)),
    st.builds(TopLabel, st.lists(numbers), st.lists(numbers)),
)
calibrations = st.builds(
    Calibration,
    temperature=st.none() | numbers,
    repair=repairs.filter(lambda repair: repair.method not in ("vector", "top_label")),
    fallbacks=st.lists(repairs, max_size=2),
    folded=st.booleans(),
    threshold=st.none() | shares,
    threshold_rule=st.none() | st.builds(ThresholdRule, costs=st.tuples(numbers, numbers)),
    abstention=st.none() | st.builds(Abstention, shares, shares, st.none() | shares, st.integers(1, 99)),
    sets=st.none() | st.builds(Sets, shares, st.just("aps"), shares | st.lists(st.none() | shares), st.integers(1, 99)),
)


@quick
@given(calibrations, st.none() | st.lists(numbers, min_size=1), st.dictionaries(st.text(), st.text(), max_size=2))
def test_a_record_survives_a_round_trip(tmp_path_factory, calibration, prior, task):
    folder = tmp_path_factory.mktemp("record")
    record = Record({"label_smoothing_factor": 0.1}, prior and np.array(prior), 0.07, 2.0, calibration, task)
    record.save(folder)
    loaded = Record.load(folder)
    assert loaded == record
    assert (None if loaded.prior is None else loaded.prior.tolist()) == prior


cells = st.text(st.sampled_from([*"ab ,;|\t\"\n'é語=#"]), max_size=8).map(lambda text: f"x{text}")


@quick
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=5),
    st.sampled_from(",;|\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_a_table_survives_any_separator(tmp_path_factory, rows, separator, line_end, is_packed):
    content, path = io.StringIO(), tmp_path_factory.mktemp("table") / ("rows.csv.gz" if is_packed else "rows.csv")
    quoting = csv.QUOTE_ALL if separator == "\t" else csv.QUOTE_MINIMAL
    csv.writer(content, delimiter=separator, lineterminator=line_end, quoting=quoting).writerows(
        [("Text", "LABEL"), *rows]
    )
    path.write_bytes((gzip.compress if is_packed else bytes)(content.getvalue().encode()))
    table = read_table(path, [{"text": ["text"], "label": ["label"]}])
    assert list(zip(table["text"], table["label"], strict=True)) == rows
