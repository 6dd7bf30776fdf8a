"""On a newer TensorFlow or Keras, no patch fails in silence. tests/e2e/test_other_versions.py renames names."""

import re
import tomllib

import keras
import pytest
import tensorflow as tf
from keras import layers
from packaging.requirements import Requirement
from processes import ROOT
from steps import Line, fit, floats

from stepkit import StepkitError
from stepkit.compat import patches, self_test, versions
from stepkit.compat.in_keras import keras_training
from stepkit.compat.in_tensorflow import tf_runtime, tf_variables


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.100.0.dev1")
    self_test._lost_abilities.cache_clear()
    yield
    self_test._lost_abilities.cache_clear()


def test_one_that_behaves_alike_trains_alike_and_in_silence(newer, capsys):
    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        self_test.require_working_patches()
    assert self_test._lost_abilities.cache_info().misses == 1
    assert fit(Line, [floats(1, 2)]).step.w.numpy() == -1.5 and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("module", "name", "value", "lost"),
    [
        (patches, "patched", lambda *_: patches.ExitStack(), "add_loss, or sync BatchNorm.*convolutions.*recomputed"),
        (patches, "ALL_REDUCE", "_is_no_longer_called", "cannot keep optimizers from summing gradients twice there"),
        (keras_training, "patched", lambda *_: patches.ExitStack(), "cannot weigh Keras's losses by share there"),
        (tf_runtime, "_KERAS_GENERATOR", "is_no_longer_read", "cannot seed the global generators there"),
    ],
)
def test_a_patch_with_no_effect_is_refused(newer, monkeypatch, module, name, value, lost):
    monkeypatch.setattr(module, name, value)
    with pytest.raises(StepkitError, match=f'Keras 3.100.0.dev1: .*{lost}.*pip install "tensorflow<.*" "keras<.*"'):
        fit(Line, [floats(1)])


def test_without_the_op_that_reads_many_variables_it_warns_once_and_saves_alike(monkeypatch, capsys):
    monkeypatch.setattr(tf_variables, "_READ_ALL", "_IsNoLongerThere")
    fit(Line, [floats(1, 2)], epochs=2, run_dir="run")
    assert capsys.readouterr().err.count("without reading variables at once") == 1
    assert fit(Line, [floats(1, 2)], epochs=3, run_dir="run").step.w.numpy() == -4.5


def test_a_missing_name_in_the_users_code_is_not_blamed_on_the_versions():
    with pytest.raises(AttributeError, match="_mine"):
        fit(type("Typo", (Line,), {"forward": lambda self, x: self.optimizer._mine}), [floats(1)], plan="eager")


def test_a_setting_that_no_kernel_knows_is_noticed():
    class Newer(layers.BatchNormalization):
        def __init__(self, momentum=0.99, cautious=False, **kwargs):
            super().__init__(momentum=momentum, **kwargs)
            self.cautious = cautious

    assert [versions.has_other_settings(Newer(0.5, each), {"momentum"}) for each in (False, True)] == [False, True]


def test_the_stated_versions_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    allowed = {each.name: each.specifier for each in map(Requirement, project["project"]["dependencies"])}
    for file in ("oldest.txt", "colab.txt", "hub.txt"):
        pins = re.findall(r"^(\w+)==([\d.]*\d)", (ROOT / ".ci" / file).read_text(), re.MULTILINE)
        assert pins and [name for name, version in pins if name in allowed and version not in allowed[name]] == []
    caps = project["tool"]["uv"]["constraint-dependencies"]
    assert sorted(re.findall('"(.*?)"', str(versions.UnsupportedVersion("")))) == caps
