"""The `video` recipe's reward."""

from antiphon import Sample


def colour(sample: Sample) -> float:
    """The share of the clip's light that has the colour asked for. Grey gets a third."""
    light = sample.frames().mean(axis=(0, 1, 2)) + 1
    return float(light[sample.row["channel"]] / light.sum())
