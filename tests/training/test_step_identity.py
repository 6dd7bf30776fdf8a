"""What counts as the same step, before it is built."""

import functools

import numpy as np
from steps import Line, Pair

import stepkit
from stepkit.training.threads.identity import identity_of


def recipe(width=1, rate=0.1, rows=4, batch_size=2, kind=Line, **options):
    data = stepkit.Arrays(np.random.default_rng().normal(size=[rows, 1]), batch_size)
    return stepkit.Recipe(lambda: functools.partial(kind, width, rate)(), data, options=stepkit.Options(**options))


def test_it_follows_code_sizes_and_devices_but_no_rate_or_value():
    assert identity_of(recipe()) == identity_of(recipe(rate=0.2, seed=1, epochs=9))
    others = [{}, {"width": 2}, {"rows": 6}, {"batch_size": 3}, {"kind": Pair}, {"devices": "cpu:2"}]
    assert len({repr(identity_of(recipe(**each))) for each in others}) == len(others)


def test_it_reads_no_file_that_the_code_seems_to_name():
    np.savez("saved.npz", x=np.ones(2))
    with np.load("saved.npz") as closed:
        x = closed["x"]
    assert identity_of(stepkit.Recipe(Line, lambda: stepkit.Arrays(x if closed else None, 2)))
