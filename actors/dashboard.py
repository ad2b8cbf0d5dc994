"""Publishes each step's metrics through Ray, for its dashboard and Prometheus."""

from collections.abc import Mapping

from ray.util.metrics import Gauge


class Dashboard:
    def __init__(self, run: str) -> None:
        self._run = run
        self._gauges: dict[str, Gauge] = {}

    def show(self, kind: str, line: Mapping[str, float]) -> None:
        """A line's `reward` becomes `ray_antiphon_<kind>_reward`, tagged with the run."""
        for key, value in line.items():
            name = "".join(c if c.isascii() and c.isalnum() else "_" for c in f"{kind}_{key}")
            if name not in self._gauges:
                self._gauges[name] = Gauge(f"antiphon_{name}", f"{kind}: {key}", ("run",))
            self._gauges[name].set(value, {"run": self._run})
