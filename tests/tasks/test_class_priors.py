import unicodedata
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

from hf_calib.errors import InputError
from hf_calib.tasks.class_data import prior_from_files
from hf_calib.tasks.options import ClassifierOptions


@pytest.fixture
def prior_of(tmp_path):
    def read(kind, text, names=("bird", "cat", "dog")):
        (tmp_path / "table.csv").write_text(text, "utf-8")
        options = ClassifierOptions(**{f"{kind}_prior": str(tmp_path / "table.csv")})
        args = SimpleNamespace(smoothing_prior="uniform", label_smoothing_factor=0.1)
        return prior_from_files(options, args, list(names))

    return read


def test_an_accent_is_one_letter_however_it_is_stored(prior_of):
    table = f"class,family\nchat,félin\nlion,{unicodedata.normalize('NFD', 'félin')}\nchèvre,bovidé\n"
    prior = prior_of("hierarchy", table, ["chat", "lion", unicodedata.normalize("NFD", "chèvre")])
    assert prior[0].tolist() == pytest.approx([0, 2 / 3, 1 / 3])


def test_branches_may_differ_in_depth(prior_of):
    prior = prior_of("hierarchy", "class,a,b\ncat,mammal,pet\ndog,mammal,pet\nbird,avian,\n")
    assert prior[1].tolist() == pytest.approx([0.2, 0, 0.8])


def test_embeddings_follow_the_models_order_of_classes(prior_of):
    prior = prior_of("similarity", "Class;x;y\ncat;1;0\ndog;0,6;0,8\nbird;0;2\n")
    assert prior[1].tolist() == pytest.approx(softmax([0, -np.inf, 6]))


@pytest.mark.parametrize(
    ("kind", "table", "cause"),
    [
        ("hierarchy", "class,family,kingdom\ncat,mammal,animal\ndog,mammal,animal\nbird,avian,animal", "'kingdom' has"),
        ("hierarchy", "class,family,notes\ncat,mammal,ok\ndog,mammal,ok\nbird,avian,ok", "'notes' has fewer"),
        ("similarity", "class,x,y\ncat,1,0\ndog,1,NaN\nbird,0,1", "class 'dog' has 'nan' under 'y'"),
        ("similarity", "class,x,y\ncat,,0\ndog,1,1\nbird,0,1", "class 'cat' has '' under 'x'"),
    ],
)
def test_a_table_that_would_give_another_prior_is_refused(prior_of, kind, table, cause):
    with pytest.raises(InputError, match=cause):
        prior_of(kind, table)
