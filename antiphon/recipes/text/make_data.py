"""Writes the text recipe's rows: three words to reverse, after one worked example."""

import json
import random
from itertools import permutations
from pathlib import Path

_WORDS = "apple river stone cloud tiger bread chair green music paper house water light horse night"
_EXAMPLE = [
    {"role": "system", "content": "Reverse the words."},
    {"role": "user", "content": "red cat moon"},
    {"role": "assistant", "content": "moon cat red"},
]


def _line(words: tuple[str, ...]) -> str:
    prompt = [*_EXAMPLE, {"role": "user", "content": " ".join(words)}]
    return json.dumps({"prompt": prompt, "answer": " ".join(reversed(words))}) + "\n"


if __name__ == "__main__":
    triples = random.Random(0).sample(list(permutations(_WORDS.split(), 3)), 224)
    for name, rows in (("train", triples[:160]), ("eval", triples[160:])):
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(map(_line, rows)))
