"""The `lodtensor` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import lodtensor as lt
from lodtensor.cli import demo, scoring, warmup

EXPECTED = (
    ArithmeticError,
    ImportError,
    IndexError,
    MemoryError,
    NotImplementedError,
    OSError,
    TypeError,
    ValueError,
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="lodtensor", description=lt.__doc__)
    top.add_argument("--threads", type=positive, help="default: the cores this process may use")
    commands = top.add_subparsers(dest="command", required=True)

    command = commands.add_parser("demo", help="train a tagger on the text that ships with Python")
    command.add_argument("--epochs", type=positive, default=3)

    command = commands.add_parser(
        "run", help="run a model on an .npz file, or a Parquet file or folder"
    )
    command.add_argument("model", type=Path, help="an export, an .onnx file or a Paddle model")
    command.add_argument("input", type=Path, help="an array or a column for each feed")
    command.add_argument("-o", "--output", type=Path, required=True, help=".npz or .parquet")
    command.add_argument("--fetch", action="append", help="a variable to write; may be repeated")
    command.add_argument("--batch-size", type=positive, help="sequences at a time; default: 1024")
    command.add_argument("--int8", action="store_true", help="quantise the model first")

    command = commands.add_parser("explain", help="show a model before and after the passes")
    command.add_argument("model", type=Path)

    command = commands.add_parser("warmup", help="fill the cache, as when building an image")
    command.add_argument("models", type=Path, nargs="*", help="default: the built-in layers")
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        lt.set_num_threads(options.threads or lt.get_num_threads())
        match options.command:
            case "demo":
                demo.run(options.epochs)
            case "run":
                scoring.run(
                    options.model,
                    options.input,
                    options.output,
                    options.fetch,
                    options.batch_size,
                    options.int8,
                )
            case "explain":
                model = lt.load_model(options.model)
                print(model.explain(model.example_feeds()))
            case "warmup":
                warmup.run(options.models)
    except EXPECTED as error:
        print(f"lodtensor: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
