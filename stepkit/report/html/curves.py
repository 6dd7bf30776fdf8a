"""The metrics of a run over its steps."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from stepkit.base.epoch import ROW_KEYS, Row
from stepkit.report import text
from stepkit.report.html import markup
from stepkit.report.html.chart import COLOURS, WIDTH, chart

_MOST_CHARTS = 12


class Curves:
    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._lines: dict[str, dict[int, float]] = defaultdict(dict)
        for each in rows:
            self.add({name: value for name, value in each.items() if name not in ROW_KEYS}, each["iteration"])

    def add(self, values: Mapping[str, float], iteration: int) -> None:
        for name, value in values.items():
            self._lines[name][iteration] = value

    def html(self) -> str:
        """A chart for each metric, with its `val_` twin. Those beyond the first few get only their last value."""
        groups: dict[str, list[str]] = defaultdict(list)
        for name in filter(self._is_worth_a_chart, self._lines):
            groups[name.removeprefix("val_")].append(name)
        ordered = [names for _, names in sorted(groups.items(), key=lambda group: not group[0].endswith("loss"))]
        rest = {name: self._last(name) for names in ordered[_MOST_CHARTS:] for name in names}
        return markup.row(map(self._figure, ordered[:_MOST_CHARTS]), gap="4px 12px") + markup.values(rest)

    def _is_worth_a_chart(self, name: str) -> bool:
        return not name.endswith("_lr") or len(set(self._lines[name].values())) > 1

    def _last(self, name: str) -> float:
        return next(reversed(self._lines[name].values()))

    def _figure(self, names: list[str]) -> str:
        legend = (
            f"{markup.span(markup.shortened(name), f'color:{colour};{markup.BOLD}')} {text.number(self._last(name))}"
            for name, colour in zip(names, COLOURS, strict=False)
        )
        drawn = chart({name: list(self._lines[name].items()) for name in names})
        return markup.block(markup.row(legend, gap="0 10px") + drawn, f"width:{WIDTH}px")
