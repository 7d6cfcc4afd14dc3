"""Lists what programs may rely on. Run it to add new names and arguments to interfaces.json."""

import argparse
import inspect
import json
import re
import subprocess
from pathlib import Path

import kernship as ks
from kernship import cli, kernels
from kernship.frontends import launches, plugins

LISTED = Path(__file__).with_name("interfaces.json")
_PREFIXES = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def parameters(function):
    """Such as "x" or "eps=1e-06". One that must be named starts with a dot."""

    def text(p):
        prefix = "." if p.kind is p.KEYWORD_ONLY else _PREFIXES.get(p.kind, "")
        default = "" if p.default is p.empty else f"={p.default!r}"
        return prefix + p.name + re.sub(r" at 0x\w+", "", default)

    return [text(p) for p in inspect.signature(function).parameters.values() if p.name[0] != "_"]


def _python(name, value, constructed=True):
    is_class = isinstance(value, type)
    has_signature = callable(value) and constructed and not (is_class and Exception in value.mro())
    yield name, parameters(value) if has_signature else []
    for member in vars(value) if is_class else ():
        if member[0] != "_" or member == "__call__":
            inner = getattr(value, member)
            yield f"{name}.{member}", parameters(inner) if inspect.isroutine(inner) else []


def _commands(name, parser):
    yield name, [action.dest for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from _commands(f"{name} {word}", inner)
        for flag in set(action.option_strings) - {"-h", "--help"}:
            yield f"{name} {flag}", []
            yield from ((f"{name} {flag} {choice}", []) for choice in action.choices or ())


def current():
    found = dict(_commands("$ kernship", cli._parser()))
    for library in ("runtime", "onnxruntime"):
        command = ["nm", "-D", "--defined-only", "--just-symbols", ks.library_path(library)]
        symbols = subprocess.check_output(command, text=True)
        found |= {f"{library}: {symbol}": [] for symbol in symbols.split()}
    for name in ks.__all__:
        made_by_users = name not in ("Compiled", "Jitted")
        found |= _python(f"kernship.{name}", getattr(ks, name), made_by_users)
    for name in dir(kernels):
        found |= _python(f"kernship.kernels.{name}", kernel := getattr(kernels, name))
        if hasattr(kernel, "buffer_bytes"):
            found |= _python(f"kernship.kernels.{name}.buffer_bytes", kernel.buffer_bytes)
    found["ks.cuda(...)[...].case"] = parameters(ks.cuda("__global__ void k() {}", "k")[1, 1].case)
    described = ("Address", "Kernel", "Launch", "Number", "Struct", "Tiles", "record")
    for value in (
        *(getattr(launches, n) for n in described),
        plugins.FrontEnd,
        plugins.Watch.intercept,
    ):
        found[f"{value.__module__}.{value.__qualname__}"] = parameters(value)
    return found


def accepts(new, old):
    """Whether every call that fitted the old parameters means the same with the new."""

    def kept(before, after):
        return before == after or ("=" not in before and after.startswith(f"{before}="))

    placed = [p for p in old if not p.startswith((".", "**"))]
    rest = [p.removeprefix(".") for p in new[len(placed) :]]
    named = [p.removeprefix(".") for p in old[len(placed) :]]
    return (
        len(new) >= len(placed)
        and all(map(kept, placed, new))
        and all(any(kept(p, q) for q in rest) for p in named)
        and all("=" in q or q[0] == "*" or q in named for q in rest)
    )


def broken(found):
    listed = json.loads(LISTED.read_text())
    return [name for name in listed if name not in found or not accepts(found[name], listed[name])]


if __name__ == "__main__":
    if names := broken(found := current()):
        raise SystemExit(f"this would break programs that use: {', '.join(names)}")
    lines = (f" {json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found))
    LISTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
