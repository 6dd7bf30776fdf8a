"""What a run's figures were measured in, such as the extractor of an FID, and from which epoch on."""

from typing import Any

from stepkit.base.epoch import Row

Spans = dict[str, list[dict[str, Any]]]  # For each metric, its `text` and `from_epoch`, the earliest first.


def continued(before: Spans, texts: dict[str, str], epochs: int) -> Spans:
    """For a start after that many finished epochs."""
    spans = {name: [each for each in old if each["from_epoch"] <= epochs] for name, old in before.items()}
    for name, text in texts.items():
        own = spans.setdefault(name, [])
        if not own or own[-1]["text"] != text:
            own.append({"text": text, "from_epoch": epochs + 1 if own else 1})
    return spans


def caption_of(spans: Spans, name: str, row: Row) -> str | None:
    """Of the figure that is logged under that name."""
    own = spans.get(name, spans.get(name.removeprefix("val_"), []))
    return next((each["text"] for each in reversed(own) if each["from_epoch"] <= row["epoch"]), None)
