"""Finds a split that is made anew in each pass, and so lets validation examples into training."""

from stepkit.base.notices import notices
from stepkit.data.datasets import DatasetPass
from stepkit.data.stream import Stream
from stepkit.step import upstream


def warn_of_leaky_split(training: Stream, evaluation: Stream) -> None:
    ours, theirs = _cuts(training), _cuts(evaluation)
    if ours and theirs and "skip" in ours | theirs:
        notices.warning(
            "The data is shuffled and then split with take and skip. That splits anew in each pass, so validation "
            "examples leak into training. Split first, or shuffle with a seed and reshuffle_each_iteration=False.",
            extra={"has_check": True},
        )


def _cuts(stream: Stream) -> set[str]:
    if not isinstance(current := stream.current, DatasetPass):
        return set()
    # Under EachPass every shuffle gets another seed for each pass.
    return upstream.cuts_after_a_shuffle(current.dataset, is_rebuilt=stream.passes_are_independent)
