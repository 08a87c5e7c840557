"""The processes that load batches."""

import multiprocessing
import os
import signal
import sys

import pytest
import torch
from transformers import TrainerCallback, default_data_collator

from hf_calib.trainer.guard import Stopped
from tests import tiny
from tests.launching import exit_code_of_fork

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")
WORKERS = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}


class Images(torch.utils.data.Dataset):
    """Each process that reads them leaves a file in `folder`."""

    def __init__(self, folder):
        self.rows, self.folder = tiny.images(24), folder
        folder.mkdir()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            (self.folder / str(os.getpid())).touch()
        return self.rows[index]


def test_no_epoch_starts_new_workers(tmp_path):
    train, validation = Images(tmp_path / "train"), Images(tmp_path / "validation")
    settings = {"num_train_epochs": 4, "eval_strategy": "epoch", "dataloader_persistent_workers": True, **WORKERS}
    settings |= {"processing_class": None, "data_collator": default_data_collator}
    tiny.trainer(tmp_path / "out", tiny.classifier("vit"), train, validation, **settings).train()
    assert [len(list(rows.folder.iterdir())) for rows in (train, validation)] == [1, 1]


def test_workers_change_no_weight(tmp_path):
    weights = []
    for workers in ({}, WORKERS | {"dataloader_persistent_workers": True}):
        trainer = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5", 20), num_train_epochs=3, **workers)
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_with_persistent_workers_other_rows_are_measured_and_not_the_first_again(tmp_path):
    rows, settings = tiny.rows("t5", 9), WORKERS | {"dataloader_persistent_workers": True}
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), None, rows[:5], **settings)
    counts = [trainer.evaluate(each)["eval_tokens"] for each in (None, rows[5:], None)]
    assert counts == [sum(len(row["labels"]) for row in each) for each in (rows[:5], rows[5:], rows[:5])]


@pytest.mark.parametrize("to_whom", ["the group", "each process"])
def test_a_signal_to_the_whole_job_still_gives_a_checkpoint(tmp_path, to_whom):
    class Send(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2 and to_whom == "the group":
                os.killpg(0, signal.SIGTERM)
            elif state.global_step == 2:
                everyone = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
                assert os.spawnlp(os.P_WAIT, "sh", "sh", "-c", f"kill {' '.join(map(str, everyone))}") == 0

    def train():
        os.setpgrp()  # So that the signal reaches this job alone.
        settings = {"max_steps": 9, "gradient_accumulation_steps": 4, "per_device_train_batch_size": 1, **WORKERS}
        trainer = tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5", 40), callbacks=[Send()], **settings)
        with pytest.raises(Stopped):
            trainer.train()

    assert exit_code_of_fork(train) == 0
    assert (tmp_path / "checkpoint-3" / "trainer_state.json").exists()
