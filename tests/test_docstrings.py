"""`help()` is enough: each public name explains its parameters and its result, and has an example that runs."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import pytest

import stepkit

PUBLIC = {name: getattr(stepkit, name) for name in stepkit.__all__ if name != "metrics"}
PUBLIC |= {f"metrics.{name}": getattr(stepkit.metrics, name) for name in stepkit.metrics.__all__}
PUBLIC |= {
    f"{name}.{member}": value
    for name, owner in PUBLIC.items()
    if inspect.isclass(owner)
    for member, value in vars(owner).items()
    if inspect.isfunction(value) and not member.startswith("_")
}


class IgnoringProgress(doctest.OutputChecker):
    """An example shows the end of its output. What a run prints as it goes comes before that."""

    def check_output(self, want, got, optionflags):
        return not want or f"\n{got}".endswith(f"\n{want}")


def entries(value, *sections):
    bodies = re.findall(rf"^(?:{'|'.join(sections)}):\n((?: .*\n)+)", inspect.getdoc(value) + "\n", re.MULTILINE)
    return set(re.findall(r"^    \**(\w+): \S", "".join(bodies), re.MULTILINE))


def example_of(name, scope):
    return doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), scope, name, None, 0)


@pytest.mark.parametrize("name", PUBLIC)
def test_each_parameter_and_result_is_explained(name):
    value = PUBLIC[name]
    assert "\nExample:\n" in inspect.getdoc(value)
    if inspect.isfunction(value):
        assert "\nReturns:\n" in inspect.getdoc(value)
    if value is stepkit.TrainStep:
        members = {each for each in dir(value()) if not each.startswith("_") and f"{name}.{each}" not in PUBLIC}
        assert entries(value, "Attributes") == members
    elif not (inspect.isclass(value) and issubclass(value, Exception)):
        assert entries(value, "Args", "Attributes") == inspect.signature(value).parameters.keys() - {"self"}


@pytest.fixture(scope="module")
def scope():
    """The imports, `Line` and `data`, which the example of `TrainStep` defines for all."""
    names = {"__name__": __name__}  # AutoGraph fails on a function that belongs to no module.
    for example in example_of("TrainStep", {}).examples:
        if not example.want:
            exec(example.source, names)
    return names


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * (each in ("bench", "check"))) for each in PUBLIC]
)
def test_the_example_runs(name, scope):
    example, report = example_of(name, scope), []
    assert example.examples
    runner = doctest.DocTestRunner(IgnoringProgress(), verbose=False)
    assert not runner.run(example, out=report.append).failed, "".join(report)


def test_each_module_has_a_docstring():
    modules = Path(stepkit.__file__).parent.rglob("*.py")
    assert [path for path in modules if not ast.get_docstring(ast.parse(path.read_text()))] == []
