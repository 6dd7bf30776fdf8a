"""No shipped recipe and no Keras example gets a warning about its step.

These run eagerly, which is quick. Traced, test_recipes and test_keras_examples let no warning pass.
"""

import pytest
from keras_examples import EXAMPLES
from mistaken import noting_mistakes
from test_recipes import NAMES, trained, write_data

import stepkit


@pytest.mark.parametrize("name", NAMES)
def test_a_shipped_recipe(name):
    write_data(name)
    with noting_mistakes() as found:
        assert len(trained(name, plan="eager", epochs=1).history) == 1
    assert found == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_keras_example(name):
    model, arguments = EXAMPLES[name]()
    with noting_mistakes() as found:
        assert stepkit.fit(model, **arguments, steps=2, plan="eager", verbose=0) is not None
    assert found == []
