import copy

import pytest
import torch

from hf_calib.calibration.record import Calibration
from hf_calib.calibration.repairs import Platt, Temperature, TopLabel, Vector
from hf_calib.modeling.folding import fold_best, fold_calibration, limits_of_fold
from tests import tiny

VECTOR = Vector([0.5, 1.0, 1.5, 2.0], [0.3, -0.2, 0.0, 1.0])


def text_inputs(model, seed):
    tokens = torch.randint(4, 30, (2, 6), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


def reloaded(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["t5", "bart", "marian", "m2m_100", "gpt2", "llama", "gemma2", "bert", "esm"])
def test_a_temperature_holds_under_stock_loading(tmp_path, family, tied):
    model = tiny.model(family, tie_word_embeddings=tied).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name.lower() and name.endswith("weight"):
            parameter.data += 0.3 * torch.randn_like(parameter)
    expected = (model(**text_inputs(model, 1)).logits / 1.7).log_softmax(-1)
    size = model.num_parameters()
    fold_best(model, [Temperature(1.7)], text_inputs(model, 0))
    loaded = reloaded(model, tmp_path)
    torch.testing.assert_close(loaded(**text_inputs(model, 1)).logits.log_softmax(-1), expected, rtol=1e-4, atol=1e-5)
    assert loaded.num_parameters() == size
    assert limits_of_fold(loaded) == ["soft_cap"] * (family == "gemma2")
    with pytest.raises(ValueError, match="never applied twice"):
        fold_best(loaded, [Temperature(1.7)], text_inputs(model, 0))


@pytest.mark.parametrize("family", ["vit", "resnet", "convnext", "deit"])
def test_a_scale_and_a_bias_for_each_class(tmp_path, family):
    model, pixels = tiny.classifier(family).eval(), torch.randn(2, 3, 3, 8, 8)
    logits = model(pixels[1]).logits
    expected = torch.tensor(VECTOR.scale) * (logits - logits.mean(1, keepdim=True)) + torch.tensor(VECTOR.bias)
    fold_best(model, [VECTOR], {"pixel_values": pixels[0]})
    torch.testing.assert_close(reloaded(model, tmp_path)(pixels[1]).logits, expected, rtol=1e-4, atol=1e-5)


def test_the_best_that_can_be_folded_is_taken_and_named(caplog):
    model = tiny.model("gpt2", "SequenceClassification").eval()  # Its head has no bias.
    inputs, repairs = text_inputs(model, 0), [TopLabel([-17, 17], [-9, 9]), Platt(2, 1), Temperature(2)]
    expected = model(**inputs).logits / 2
    assert fold_calibration(model, Calibration(repair=repairs[0]), repairs, inputs).repair == Temperature(2)
    torch.testing.assert_close(model(**inputs).logits, expected)
    assert "cannot be folded" in caplog.text


def test_a_head_is_untied_where_the_layer_before_it_cannot_take_the_scale(tmp_path):
    model = tiny.model("llama", tie_word_embeddings=True).eval()
    model.model.norm.weight = model.model.layers[0].input_layernorm.weight
    model._tied_weights_keys = model._tied_weights_keys | {"model.norm.weight": "model.layers.0.input_layernorm.weight"}
    model.model.layers[0].self_attn.o_proj.weight.data *= 50
    inputs = text_inputs(model, 0)
    expected = model(**inputs).logits / 2
    fold_best(model, [Temperature(2)], inputs)
    torch.testing.assert_close(model(**inputs).logits, expected)
    assert not model.config.tie_word_embeddings and limits_of_fold(model) == ["untied"]


def test_a_model_that_bends_its_logits_is_refused_and_left_as_it_was():
    model = tiny.model("bert", "SequenceClassification").eval()
    model.register_forward_hook(lambda module, inputs, outputs: {"logits": (5 * outputs.logits).sin()})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="cannot be folded"):
        fold_best(model, [Temperature(2)], text_inputs(model, 0))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
