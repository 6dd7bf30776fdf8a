"""Finds a split that is made anew in each pass, and so lets validation examples into training."""

from stepkit.base.log import logger
from stepkit.compat.in_tensorflow import tf_data
from stepkit.data.sources.datasets import DatasetPass
from stepkit.data.stream import Stream


def warn_of_leaky_split(training: Stream, evaluation: Stream | None) -> None:
    ours, theirs = _cuts(training), _cuts(evaluation) if evaluation else set()
    if ours and theirs and "skip" in ours | theirs:
        logger.warning(
            "The data is shuffled and then split with take and skip. That splits anew in each pass, so validation "
            "examples leak into training. Split first, or shuffle with a seed and reshuffle_each_iteration=False.",
            extra={"has_check": True},
        )


def _cuts(stream: Stream) -> set[str]:
    if stream.reads_the_model or not isinstance(current := stream.current, DatasetPass):
        return set()
    # Under EachPass every shuffle gets another seed for each pass.
    return tf_data.cuts_after_a_shuffle(current.dataset, is_rebuilt=stream.passes_are_independent)
