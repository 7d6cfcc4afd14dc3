"""The `kernship` command. Exit status: 0 success, 1 a failed check, 2 bad input."""

import argparse
import contextlib
import importlib
import json
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import _native
from ..errors import ArgumentError, Error, VerificationError
from ..support import log, spellings
from . import kernels
from .options import add_arch, backends_in, number, path
from .result import Result
from .wording import for_command_line

_MODEL_HELP = (
    "FILE.py:NAME or MODULE:NAME, a function that returns (model, inputs) or "
    "(model, inputs, dynamic_shapes)"
)
_EXPORT_HELP = "a .ksop or .onnx file, an export's folder, or its name in the cache"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Report a wrong flag as any other error is reported, which includes --json."""
        self.print_usage(sys.stderr)
        raise ArgumentError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kernship", description="Ship custom GPU kernels, unedited.")
    parser.add_argument("--version", action="version", version=f"kernship {_native.version}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument("-v", "--verbose", action="store_true", help="say more about each step")
        return sub

    emulate_help = "use Triton's interpreter and ONNX Runtime's CPU provider in place of a GPU"
    export = command("export", "export a model to a folder, or a wrapper to a .ksop file")
    export.add_argument("model", help=_MODEL_HELP)
    export.add_argument(
        "-o", "--out", "--out-dir", type=path, help="a folder, or FILE.ksop (default: the cache)"
    )
    export.add_argument("--name", help="default: the model's class or function name")
    add_arch(export, "this GPU")
    export.add_argument(
        "--backend",
        "--backends",
        action="extend",
        type=backends_in,
        help="native, onnx or tensorrt (default: native, onnx, and tensorrt if installed)",
    )
    export.add_argument(
        "--plugin-api",
        type=str.lower,
        choices=("auto", "v2", "v3"),
        default="auto",
        help="for TensorRT",
    )
    export.add_argument(
        "--tactics",
        type=number(int, zero=True),
        default=0,
        help="configs per autotuner for TensorRT to time",
    )
    export.add_argument(
        "--dynamic", action="store_true", help="make each input's leading dimension dynamic"
    )
    export.add_argument(
        "--layout",
        choices=("bundle", "model-repository"),
        default="bundle",
        help="model-repository adds the model to a repository of NVIDIA Triton Inference Server",
    )
    export.add_argument("--served-at", help="that repository's path on the server (default: --out)")
    export.add_argument(
        "--batching",
        choices=("auto", "on", "off"),
        help="whether its requests share batches (default: if rows are proved independent)",
    )

    inspect = command("inspect", "list the signature, guards, steps and binaries of an export")
    inspect.add_argument("path", type=path, help=_EXPORT_HELP)

    verify = command("verify", "check an export's files and, with --model, its results")
    verify.add_argument("path", type=path, help=_EXPORT_HELP)
    verify.add_argument("--model", help=_MODEL_HELP)
    verify.add_argument("--dynamic", action="store_true", help="as it was given to export")
    verify.add_argument(
        "--backend", type=str.lower, choices=spellings.BACKENDS, help="default: the export's first"
    )
    verify.add_argument(
        "--tolerance", type=number(float, zero=True), help="relative (default: by dtype)"
    )
    verify.add_argument("--emulate", action="store_true", help=emulate_help)

    command("doctor", "say what this machine can export and run, and what is missing")

    conformance = command("conformance", "run the conformance suite")
    conformance.add_argument(
        "--backend", action="append", help="op, native, onnx, onnx-graph or tensorrt (default: all)"
    )
    conformance.add_argument("--case", action="append", help="default: all")
    conformance.add_argument(
        "--list", action="store_true", help="name the cases without running them"
    )
    conformance.add_argument("--emulate", action="store_true", help=emulate_help)
    kernels.add_parser(commands)
    return parser


def _printable(text: str) -> str:
    """Names in a file must not steer the terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def main(argv: Sequence[str] | None = None) -> int:
    as_json = "--json" in (sys.argv if argv is None else argv)
    try:
        options = _parser().parse_args(argv)
        as_json = options.json
        # What the user's model prints must not end up inside the JSON.
        quiet = contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext()
        with quiet, log.verbosely(options.verbose):
            result: Result = importlib.import_module(f".{options.command}", __name__).run(options)
    except Error as error:
        message = for_command_line(str(error))
        print(_printable(f"kernship: error: {message}"), file=sys.stderr)
        if as_json:
            print(json.dumps({"ok": False, "error": message}))
        return 1 if isinstance(error, VerificationError) else 2
    except KeyboardInterrupt:
        return 130
    with contextlib.suppress(BrokenPipeError):
        data = result.data if isinstance(result.data, list) else {"ok": result.ok, **result.data}
        text = json.dumps(data, indent=1, default=str) if options.json else result.text
        print(_printable(text), flush=True)
    return 0 if result.ok else 1
