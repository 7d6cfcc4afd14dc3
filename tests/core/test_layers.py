"""The rules of the package's layout that import-linter cannot check, and that it is switched on."""

import ast
import collections
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, output_of

PACKAGE = ROOT / "python/kernship"
MODULES = {
    path: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.relative_to(PACKAGE).parts[0] != "kernels"
}


def nodes(kind):
    return ((p, n) for p, tree in MODULES.items() for n in ast.walk(tree) if isinstance(n, kind))


def test_no_layer_reaches_a_higher_one_through_the_package_itself():
    taken = {alias.name for _, node in nodes(ast.Import) for alias in node.names} & {"kernship"}
    for path, node in nodes(ast.ImportFrom):
        package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
        name = "." * node.level + (node.module or "")
        if importlib.util.resolve_name(name, package) == "kernship":
            taken |= {alias.name for alias in node.names}
    assert taken - {path.stem for path in PACKAGE.iterdir()} <= {"_native"}


def test_each_class_name_has_one_meaning():
    homes = collections.defaultdict(list)
    for path, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef | ast.TypeAlias):
                homes[getattr(node.name, "id", node.name)].append(path)
    assert {n: paths for n, paths in homes.items() if len(paths) > 1 and n[0] != "_"} == {}


@pytest.mark.parametrize(
    ("call", "home"),
    [("_native.OpData", "ir/writer.py"), ("Alternative", "frontends/packing.py"), ("Error", None)],
)
def test_what_is_made_in_one_place(call, home):
    """The bare `Error` is made nowhere, so that every error has a class to tell it by."""
    callers = {path for path, node in nodes(ast.Call) if ast.unparse(node.func) == call}
    assert callers == ({PACKAGE / home} if home else set())


def test_the_linter_finds_each_kind_of_wrong_import(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "kernship", ignore=shutil.ignore_patterns("*.pyc"))
    planted = {
        "ir/ops.py": "from ..runtime import op",
        "kernels/gemm/hopper/gemm.py": "from kernship.frontends import plugins",
        "tracing/path.py": "from ..frontends import triton",
        "runtime/op.py": "import triton",
        "support/settings.py": "from . import log",
    }
    for file, line in planted.items():
        (copy / file).write_text(f"{(copy / file).read_text()}\n{line}\n")
    # -S leaves out the installed kernship, so that the linter finds the copy.
    program = "from importlinter.cli import lint_imports_command as run; run()"
    done = subprocess.run(
        [sys.executable, "-S", "-c", program, "--no-cache", "--config", ROOT / "pyproject.toml"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert f"0 kept, {len(planted)} broken" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 1


def test_serving_imports_nothing_that_exporting_needs():
    script = f"""
import sys, kernship as ks
stored = {str(Path(ROOT, "tests/released/format1"))!r}
ks.load(stored + "/model"), ks.Op.load(stored + "/wrapper.ksop").describe(), ks.model_repository
print({{"triton", "kernship.frontends", "kernship.tracing"}} & set(sys.modules))
"""
    assert output_of(sys.executable, "-c", script) == "set()\n"
