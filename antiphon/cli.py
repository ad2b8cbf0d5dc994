"""The `antiphon` command."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import antiphon
from antiphon.recipes import BUILT_IN
from runtime.errors import AntiphonError, RewardError, Terminated


def main() -> None:
    arguments = _arguments()
    signal.signal(signal.SIGTERM, _terminate)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    try:
        arguments.command(arguments)
    except AntiphonError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # As after `| head`. Exiting would flush, and fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if error.filename is None:
            raise
        sys.exit(f"error: {error.filename}: {error.strerror}")
    except KeyboardInterrupt as signalled:
        print("\nstopped. The same command resumes from the last checkpoint.", file=sys.stderr)
        sys.exit(143 if isinstance(signalled, Terminated) else 130)


def _terminate(*_: object) -> None:
    raise Terminated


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
        trust=arguments.trust,
    )
    print(f"the model after {step} steps is in {arguments.destination}")


def _eval(arguments: argparse.Namespace) -> None:
    options = {key: getattr(arguments, key) for key in ("checkpoint", "recipe", "output", "trust")}
    print(json.dumps(antiphon.evaluate(arguments.run, *arguments.overrides, **options), indent=2))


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


def _arguments() -> argparse.Namespace:
    """argparse stops collecting overrides at the first option."""
    parser = _parser()
    arguments, rest = parser.parse_known_args()
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = [*getattr(arguments, "overrides", ()), *rest]
    return arguments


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

    judge = _command(commands, "eval", _eval, "compare a checkpoint or an export with its base")
    _run(judge, "a run folder, or an export")
    judge.add_argument("--recipe", help="for an export whose run is gone")
    judge.add_argument("--output", help="a new folder, for the samples and a report")
    _overrides(judge)

    export = _command(commands, "export", _export, "write the model in the format it came in")
    _run(export, "a run folder")
    export.add_argument("destination", help="a folder that does not exist yet")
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
    _overrides(parser)


def _run(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("run", help=meaning)
    parser.add_argument(
        "--checkpoint", type=_checkpoint, default="best", help="best, last or a step"
    )
    parser.add_argument(
        "--trust", action="store_true", help="run the code that someone else's run names"
    )


def _overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as train.lr=1e-5"
    )
