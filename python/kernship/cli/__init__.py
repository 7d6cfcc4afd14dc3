"""The `kernship` command. Exit status: 0 success, 1 a failed check, 2 bad input."""

import argparse
import contextlib
import importlib
import json
import sys
from collections.abc import Sequence

from .. import _native, log
from ..errors import Error, VerificationError
from .result import Result

_MODEL_HELP = (
    "FILE.py:NAME or MODULE:NAME, a function that returns (model, inputs) or "
    "(model, inputs, dynamic_shapes)"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernship", description="Ship custom GPU kernels, unedited."
    )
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
        "-o", "--out", "--out-dir", help="a folder, or FILE.ksop (default: the cache)"
    )
    export.add_argument("--name", help="default: the model's class or function name")
    export.add_argument(
        "--arch", "--archs", action="append", help="such as sm_80,sm_90 (default: this GPU)"
    )
    export.add_argument("--backend", action="append", help="default: onnx")
    export.add_argument(
        "--dynamic", action="store_true", help="make each input's leading dimension dynamic"
    )

    inspect = command("inspect", "list the signature, guards, steps and binaries of an export")
    inspect.add_argument("path", help="a .ksop or .onnx file, or an export's folder")

    verify = command("verify", "check an export's files and, with --model, its results")
    verify.add_argument("path", help="a .ksop or .onnx file, or an export's folder")
    verify.add_argument("--model", help=_MODEL_HELP)
    verify.add_argument("--dynamic", action="store_true", help="as it was given to export")
    verify.add_argument("--tolerance", type=float, help="relative (default: by dtype)")
    verify.add_argument("--emulate", action="store_true", help=emulate_help)

    command("doctor", "say what this machine can export and run, and what is missing")

    conformance = command("conformance", "run the conformance suite")
    conformance.add_argument(
        "--backend", action="append", help="op, onnx or onnx-graph (default: all)"
    )
    conformance.add_argument("--case", action="append", help="default: all")
    conformance.add_argument(
        "--list", action="store_true", help="name the cases without running them"
    )
    conformance.add_argument("--emulate", action="store_true", help=emulate_help)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    # What the user's model prints must not end up inside the JSON.
    quiet = contextlib.redirect_stdout(sys.stderr) if options.json else contextlib.nullcontext()
    try:
        with quiet, log.verbosely(options.verbose):
            result: Result = importlib.import_module(f".{options.command}", __name__).run(options)
    except Error as error:
        print(f"kernship: error: {error}", file=sys.stderr)
        if options.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        return 1 if isinstance(error, VerificationError) else 2
    except KeyboardInterrupt:
        return 130
    with contextlib.suppress(BrokenPipeError):
        print(
            json.dumps({"ok": result.ok, **result.data}, indent=1) if options.json else result.text,
            flush=True,
        )
    return 0 if result.ok else 1
