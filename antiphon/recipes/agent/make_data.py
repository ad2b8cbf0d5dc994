"""Writes the `agent` recipe's houses, its careless demonstrations, and its model's description."""

import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

HERE = Path(__file__).parent
THINGS = ["lamp", "clock", "piano", "mirror", "kettle", "carpet"]
ROOMS = ["attic", "cellar", "kitchen", "hall", "study", "garage"]
COLOURS = ["red", "green", "blue", "white", "yellow", "grey"]
CARE = 0.7
"""How often a demonstration copies the right word. Otherwise it guesses."""
TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>{{
{"name": call.function.name, "arguments": call.function.arguments} | tojson }}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CONFIG = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}


def house(draw: random.Random) -> dict[str, Any]:
    rooms = dict(zip(THINGS, draw.sample(ROOMS, len(ROOMS)), strict=True))
    colours = dict(zip(ROOMS, draw.sample(COLOURS, len(COLOURS)), strict=True))
    thing = draw.choice(THINGS)
    prompt = f"Which colour is the room with the {thing}?"
    return {"prompt": prompt, "rooms": rooms, "colours": colours, "answer": colours[rooms[thing]]}


def demonstration(draw: random.Random) -> Iterator[dict[str, Any]]:
    """Yields a row for each of the three turns."""
    row, tools = house(draw), [{"function": {"name": name}} for name in ("find", "look")]
    chat, word = [{"role": "user", "content": row["prompt"]}], row["prompt"].split()[-1][:-1]
    for name, key, facts in (("find", "thing", row["rooms"]), ("look", "room", row["colours"])):
        word = word if draw.random() < CARE else draw.choice(list(facts))
        call = f"<tool_call>{json.dumps({'name': name, 'arguments': {key: word}})}</tool_call>"
        yield {"prompt": list(chat), "tools": tools, "completion": call}
        word = facts[word]
        chat += [{"role": "assistant", "content": call}, {"role": "tool", "content": word}]
    word = word if draw.random() < CARE else draw.choice(COLOURS)
    yield {"prompt": chat, "tools": tools, "completion": word}


def write_model(texts: Iterable[str]) -> None:
    """The tokenizer takes any text, and has one token for each thing, and for what lies between."""
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex("|".join([*THINGS, *ROOMS, *COLOURS, "\n"])), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|im_end|>", "<|im_start|>"], initial_alphabet=as_bytes.alphabet()
    )
    tokenizer.train_from_iterator(texts, trainer)
    (folder := HERE / "model").mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(described, indent=2))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = CONFIG | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    draw = random.Random(0)
    files = {
        "train": [house(draw) for _ in range(128)],
        "eval": [house(draw) for _ in range(48)],
    }
    for name, rows in files.items():
        (HERE / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    turns = [row for _ in range(2000) for row in demonstration(draw)]
    parquet.write_table(pyarrow.Table.from_pylist(turns), HERE / "demonstrations.parquet")
    texts = [text for row in turns for text in (row["prompt"][0]["content"], row["completion"])]
    write_model([*texts, "system\nTools: find look", "user\nassistant\ntool\n"])


if __name__ == "__main__":
    main()
