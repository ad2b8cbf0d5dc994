"""The `antiphon` command."""

import argparse
import json
import signal
import sys
from collections.abc import Callable
from typing import Any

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


def _export(arguments: argparse.Namespace) -> None:
    step = antiphon.export(
        arguments.run,
        arguments.destination,
        arguments.checkpoint,
        adapter=arguments.adapter,
        standalone=arguments.standalone,
    )
    print(f"the model after {step} steps is in {arguments.destination}")


def _checkpoint(name: str) -> str | int:
    return name if name in ("best", "last") else int(name.removeprefix("step-"))


def _serve_up(arguments: argparse.Namespace) -> None:
    print(json.dumps(antiphon.serve_up(arguments.recipe, *arguments.overrides), indent=2))


def _serve_status(_: argparse.Namespace) -> None:
    print(json.dumps(antiphon.serve_status(), indent=2))


def _serve_down(arguments: argparse.Namespace) -> None:
    print(f"removed {', '.join(antiphon.serve_down(arguments.name)) or 'nothing'}")


def _score(arguments: argparse.Namespace) -> None:
    failures = 0
    for result in antiphon.score(arguments.recipe, arguments.file, *arguments.overrides):
        print(json.dumps(result))
        failures += result["reward"] is None
    if failures:
        raise RewardError(f"{failures} rows could not be scored; each one's `failure` says why")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="antiphon", description="Reinforcement learning for generative models."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _recipe(_command(commands, "train", _train, "train; the same `output` resumes"))
    _recipe(_command(commands, "check", _check, "validate settings, data and placement"))
    score = _command(commands, "score", _score, "run the recipe's rewards on ready-made rows")
    _recipe(score, file="rows of `prompt`, and `completion`, `audio`, `image` or `video`")
    _recipe(_command(commands, "sft", _sft, "run only the supervised warm start"))

    export = _command(commands, "export", _export, "write the model in the format it came in")
    export.add_argument("run", help="a run folder")
    export.add_argument("destination", help="a folder that does not exist yet")
    export.add_argument(
        "--checkpoint", type=_checkpoint, default="best", help="best, last or a step"
    )
    export.add_argument("--adapter", action="store_true", help="LoRA as a peft adapter, not merged")
    export.add_argument("--standalone", action="store_true", help="a composite's text model alone")

    serve = commands.add_parser("serve", help="manage serving apps that outlive a run")
    actions = serve.add_subparsers(required=True, metavar="ACTION")
    _recipe(_command(actions, "up", _serve_up, "start the recipe's engines and reward models"))
    _command(actions, "status", _serve_status, "describe the apps, as JSON")
    down = _command(actions, "down", _serve_down, "remove the apps")
    down.add_argument("name", nargs="?", help="only those with this serve.name")
    return parser


def _command(
    commands: Any, name: str, run: Callable[[argparse.Namespace], None], summary: str
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(command=run)
    return parser


def _recipe(parser: argparse.ArgumentParser, **between: str) -> None:
    parser.add_argument("recipe", help=f"a YAML file, or one of: {', '.join(BUILT_IN)}")
    for name, meaning in between.items():
        parser.add_argument(name, help=meaning)
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as train.lr=1e-5"
    )
