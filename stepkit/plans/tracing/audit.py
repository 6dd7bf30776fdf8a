"""Looks through a traced step for what no checkpoint can hold."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from stepkit.base.errors import listing, some_of
from stepkit.base.log import logger
from stepkit.optimize.monitoring.observing import is_scratch
from stepkit.plans.tracing.task import Task
from stepkit.plans.tracing.traced import TracedStep
from stepkit.step.python_draws import PythonDraws
from stepkit.step.state.fixed import is_fixed
from stepkit.step.state.inventory import replica_parts
from stepkit.step.state.lookup_tables import MUTABLE_TYPES

STATEFUL_RANDOM_OP = re.compile(
    r"Random(?!Dataset|IndexShuffle).*|(Parameterized)?TruncatedNormal|Multinomial|.*CandidateSampler|SampleDistortedBoundingBox.*"
)
_TABLE_CHANGES = ("LookupTableInsert", "LookupTableRemove")


def audit(task: Task, traced: TracedStep) -> None:
    if task.setup.is_saved:
        for message in filter(None, (look(task, traced) for look in (raw_draws, changed_tables, _unheld_variables))):
            logger.warning(message)


@contextmanager
def watching_python_draws(task: Task) -> Iterator[PythonDraws]:
    """Around steps that run Python: eagerly, or through `tf.numpy_function`."""
    draws = PythonDraws(task.record.step)
    yield draws
    if task.setup.is_saved and task.is_training and (used := draws.used()):
        logger.warning(
            f"{task.title} draws from {listing(used)}, whose state is not saved, so a resumed run will not be exact. "
            "Draw from self.rng. For a tf.numpy_function, pass it a seed from there, for np.random.default_rng(seed)."
        )


def raw_draws(task: Task, traced: TracedStep) -> str | None:
    if not (random_ops := set(filter(STATEFUL_RANDOM_OP.fullmatch, traced.op_types))):
        return None
    return (
        f"{task.title} draws from stateful tf.random ops ({listing(random_ops)}), whose state cannot be saved, so a "
        "resumed run will not be exact. Draw from self.rng, or from a tf.random.Generator kept on the step."
    )


def changed_tables(task: Task, traced: TracedStep) -> str | None:
    if not any(op.startswith(_TABLE_CHANGES) for op in traced.op_types):
        return None
    if task.setup.coordinator.size > 1:
        return f"{task.title} changes a tf.lookup table, and only the chief's is saved. Keep that state in variables."
    held = {
        id(each.resource_handle) for each in task.setup.inventory.tables.values() if isinstance(each, MUTABLE_TYPES)
    }
    captures = (pair for function in traced.functions for pair in function.graph.captures)
    changed = {
        id(table) for table, used in captures if any(op.type.startswith(_TABLE_CHANGES) for op in used.consumers())
    }
    if held and changed <= held:
        return None
    return (
        f"{task.title} changes a tf.lookup table that the step does not hold, so no checkpoint has it. "
        "Keep it in an attribute of the step."
    )


def _unheld_variables(task: Task, traced: TracedStep) -> str | None:
    listed = [*task.setup.inventory.distinct_variables(), *task.seeder.own_variables()]
    saved = {id(each) for variable in listed for each in (variable, *replica_parts(variable))}
    if not (
        unsaved := {
            each.name
            for each in traced.variables.values()
            if id(each) not in saved and not (is_scratch(each) or is_fixed(each))
        }
    ):
        return None
    return (
        f"{task.title} uses variables that the step does not hold ({some_of(sorted(unsaved), 3)}), so no "
        "checkpoint has them. If they change, keep them, or their model, in an attribute of the step."
    )
