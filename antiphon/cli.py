"""The `antiphon` command."""

import argparse
import json
import signal
import sys

import antiphon
from antiphon.recipes import BUILT_IN
from runtime.errors import AntiphonError, RewardError


def main() -> None:
    arguments = _parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments.command(arguments)
    except AntiphonError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\nstopped. The same command resumes from the last checkpoint.", file=sys.stderr)
        sys.exit(130)


def _train(arguments: argparse.Namespace) -> None:
    print(f"the run is in {antiphon.train(arguments.recipe, *arguments.overrides)}")


def _sft(arguments: argparse.Namespace) -> None:
    print(f"the model is in {antiphon.sft(arguments.recipe, *arguments.overrides)}")


def _check(arguments: argparse.Namespace) -> None:
    print(json.dumps(antiphon.check(arguments.recipe, *arguments.overrides), indent=2))


def _score(arguments: argparse.Namespace) -> None:
    failures = 0
    for result in antiphon.score(arguments.recipe, arguments.file, *arguments.overrides):
        print(json.dumps(result))
        failures += result["reward"] is None
    if failures:
        raise RewardError(f"{failures} rows could not be scored; each one's `failure` says why")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="antiphon", description="Reinforcement learning for speech and text models."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, summary in (
        ("train", _train, "train; the same `output` resumes"),
        ("check", _check, "validate settings, data and placement, loading no weights"),
        ("score", _score, "run the recipe's rewards on ready-made rows"),
        ("sft", _sft, "run only the supervised warm start"),
    ):
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(command=command)
        sub.add_argument("recipe", help=f"a YAML file, or one of: {', '.join(BUILT_IN)}")
        if command is _score:
            sub.add_argument("file", help="JSONL rows of `prompt`, and `completion` or `audio`")
        sub.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="such as train.lr=1e-5"
        )
    return parser
