"""The best epoch so far, and the patience. Both follow from the history."""

import math

from stepkit.base.epoch import ROW_KEYS, Row
from stepkit.base.errors import StepkitError, listing, suggestion
from stepkit.store.results.captions import Spans, caption_of


class Best:
    def __init__(self, option: str, patience: int | None, history: list[Row], captions: Spans) -> None:
        direction, _, name = option.partition(":")
        self.name = name.strip()
        self.row: Row | None = None
        self._sign = 1 if direction == "min" else -1
        self._patience = patience
        self._captions = captions
        self._epochs_without = 0
        self._was_seen = False
        for row in history:
            self.observe(row)

    def observe(self, row: Row) -> None:
        self._was_seen |= self.name in row
        if self.name in row and self.row is not None and self._caption_in(row) != self._caption_in(self.row):
            self.row, self._epochs_without = None, 0  # The figures of two extractors cannot be compared.
        value = row.get(self.name, math.nan)
        if math.isfinite(value) and (self.row is None or self._sign * value < self._sign * self.row[self.name]):
            self.row, self._epochs_without = row, 0
        elif self._was_seen:
            self._epochs_without += 1

    def _caption_in(self, row: Row) -> str | None:
        return caption_of(self._captions, self.name, row)

    @property
    def iteration(self) -> int | None:
        return None if self.row is None else self.row["iteration"]

    def stop_reason(self) -> str | None:
        if self._patience is None or self._epochs_without < self._patience:
            return None
        return f"no better {self.name} in {self._epochs_without} epochs, so patience ran out"

    def require_seen(self, row: Row) -> None:
        if not self._was_seen:
            names = row.keys() - ROW_KEYS
            raise StepkitError(
                f"best watches '{self.name}', but the metrics are: {listing(names)}.{suggestion(self.name, names)} "
                "Correct it and start again: a run with a folder continues after this epoch."
            )
