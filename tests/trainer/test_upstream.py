"""The private members of the stock trainer that `hf_calib.trainer` relies on."""

import inspect

import pytest
import torch
from accelerate import Accelerator
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, Seq2SeqTrainer, Trainer, TrainingArguments

from hf_calib.data.models import attention_of
from hf_calib.trainer.devices import use_one_gpu
from hf_calib.trainer.stepper import version_of


@pytest.mark.parametrize(
    ("method", "first_arguments", "caller"),
    [
        ("_get_dataloader", ["dataset"], "get_train_dataloader"),
        ("_set_signature_columns_if_needed", [], "_remove_unused_columns"),
        ("_save_checkpoint", ["model", "trial"], "_maybe_log_save_evaluate"),
        ("_load_from_checkpoint", ["resume_from_checkpoint", "model"], "train"),
        ("_load_best_model", [], "_finalize_training"),
        ("_finalize_training", ["trial"], "_inner_training_loop"),
        ("_prepare_for_training", ["max_steps", "train_dataloader"], "_inner_training_loop"),
        ("_clip_grad_norm", ["model"], "_run_epoch"),
        ("_get_grad_norm", ["model", "grad_norm"], "_run_epoch"),
        ("_save", ["output_dir", "state_dict"], "save_model"),
        ("_get_output_dir", ["trial"], "_save_checkpoint"),
        ("_prepare_inputs", ["inputs"], "prediction_step"),
        ("save_model", ["output_dir", "_internal_call"], "_save_checkpoint"),
    ],
)
def test_method_is_still_there_and_called(method, first_arguments, caller):
    arguments = list(inspect.signature(getattr(Trainer, method)).parameters)
    assert arguments[1 : 1 + len(first_arguments)] == first_arguments
    assert f"self.{method}(" in inspect.getsource(getattr(Trainer, caller))


@pytest.mark.parametrize(
    ("attribute", "owner"),
    [
        ("_train_batch_size", Trainer),
        ("_signature_columns", Trainer),
        ("_initial_global_step", Trainer),
        ("_gen_kwargs", Seq2SeqTrainer),
        ("_no_split_modules", PreTrainedModel),
    ],
)
def test_attribute_is_still_set(attribute, owner):
    assert f"self.{attribute} = " in inspect.getsource(owner)


@pytest.mark.parametrize("name", ["self._models", "_is_accelerate_prepared"])
def test_accelerate_still_tracks_prepared_models(name):
    assert name in inspect.getsource(Accelerator.prepare_model)


def test_an_injected_adapter_is_still_marked():
    assert "self._hf_peft_config_loaded = True" in inspect.getsource(PreTrainedModel.add_adapter)


def test_the_number_of_gpus_can_still_be_set(tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True)
    use_one_gpu(args)
    assert args.n_gpu == 1


def test_a_config_still_names_its_attention():
    assert attention_of(PreTrainedConfig(attn_implementation="sdpa")) == "sdpa"


def test_a_change_in_place_still_shows():
    tensor = torch.zeros(2)
    before = version_of(tensor)
    assert version_of(tensor) == before != version_of(tensor.add_(1))


@pytest.mark.parametrize("method", ["_prefill", "_update_model_kwargs_for_generation", "_has_unfinished_sequences"])
def test_the_stock_search_still_uses_what_ours_does(method):
    assert f"self.{method}(" in inspect.getsource(GenerationMixin._beam_search)
