"""Teaches a model to answer briefly, then judges and exports it.

python examples/brevity.py train.txt held-out.txt runs/brief [key=value ...]
"""

import sys
from pathlib import Path

import antiphon


def brevity(sample: antiphon.Sample) -> float:
    """1 for a finished answer of three words, and less for any other."""
    words = len((sample.completion or "").split())
    return 0.0 if sample.truncated else 1 / (1 + abs(words - 3))


def main(train: str, held_out: str, output: str, *overrides: str) -> Path:
    run = antiphon.train(
        Path(__file__).with_suffix(".yaml"),
        *(f"data.train={train}", f"data.eval={held_out}", f"output={output}", *overrides),
    )
    antiphon.export(run, model := run / "model")
    judged = antiphon.evaluate(model)["trained"]
    print(
        "reward {reward:.2f}, up {reward_change_low:.2f} to {reward_change_high:.2f}".format(
            **judged
        )
    )
    return model


if __name__ == "__main__":
    main(*sys.argv[1:])
