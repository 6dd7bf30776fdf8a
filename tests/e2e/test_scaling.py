"""1, 2 and 4 workers, each in a network namespace of its own."""

from contextlib import closing

import pytest
from namespaces import Network, why_no_network
from processes import Command
from scaling import Meter, predicted, ring_bytes, second_epoch
from steps import fit
from tagger import Tagger, assert_matches, batches_of, by_hand, sentences


def train(count):
    """With SGD, which shows a wrong scale. Four workers get shares of 2, 1, 1 and 1, and at last three are empty."""
    batches = batches_of(sentences(11), 5)
    run = fit(Tagger, batches, epochs=2, devices="cpu")
    assert run.step.model.distribute_strategy.num_replicas_in_sync == count
    assert_matches(run, by_hand(batches, 2))
    if count == 2:
        assert_a_step_sends_what_the_docs_say(Meter(run.step.model.distribute_strategy))


def assert_a_step_sends_what_the_docs_say(meter):
    (weights, short), (_, long) = (second_epoch("dense 256", steps, meter) for steps in (2, 12))
    *counted, sent = (long - short) / 10
    assert counted == [3, 4 * weights + 20, 0]
    assert ring_bytes(2, *counted[1:]) < sent < 1.05 * predicted(2, *counted)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_any_number_of_workers_makes_the_update_of_a_loop_by_hand(count):
    if why := why_no_network():
        pytest.skip(why)
    with closing(Network(count)) as network:
        workers = [
            Command(train, count, network=machine, TF_CONFIG=network.tf_config(index), TF_NUM_INTRAOP_THREADS="1")
            for index, machine in enumerate(network.machines)
        ]
        for worker in workers:
            worker.ends_with(0)
