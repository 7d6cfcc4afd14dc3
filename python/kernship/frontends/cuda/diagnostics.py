"""Rewrites a compiler's log to point at the user's files, Python ones included."""

import collections
import linecache
import re
import sys
from collections.abc import Iterator

from ...errors import is_user_file
from .program import CudaProgram, Language

# The file name for source that has no file. Its folder does not exist, so that no header is found
# beside it.
UNNAMED = "/<kernship>/source.cu"
_NAME_EXPRESSIONS = "__nv_name_map"
_MAX_LINES = 40


def explain(program: CudaProgram, entry: str, log: str) -> str:
    """A compiler's log for the user: shortened, and with locations in the user's own files."""
    log = log.strip()
    first = re.search(r"^(.*)\(\d+\): (?:catastrophic )?error(.*)", log, re.M)
    if first and first[1] == _NAME_EXPRESSIONS:
        return (
            f"{entry} does not name exactly one __global__ function{first[2]}. A template needs "
            "all its arguments, and overloads need names of their own"
        )

    def place(file: str, line: str) -> str:
        if file != UNNAMED:
            return f"{file}:{line}"
        return _locate(program, int(line)) if program.language is Language.CPP else "signature"

    log = re.sub(r"^.* detected in the compilation of .*\n?", "", log, flags=re.M)
    log = re.sub(r"^(\S.*?)\((\d+)\)(?=: )", lambda m: place(m[1], m[2]), log, flags=re.M)
    log = re.sub(rf"line (\d+) of ({re.escape(UNNAMED)})", lambda m: place(m[2], m[1]), log)
    log = re.sub(
        r"^ptxas \S.*?, line (\d+);",
        lambda m: f"{_locate(program, int(m[1]))}:" if program.language is Language.PTX else m[0],
        log,
        flags=re.M,
    )
    lines = [line for line in log.splitlines() if line.strip()]
    # Warnings that come first must not crowd out the error.
    start = next((i for i, line in enumerate(lines) if re.search(r": .*\berror\b", line)), 0)
    more = ["..."] if len(lines) > start + _MAX_LINES else []
    return "\n".join(["", *lines[start : start + _MAX_LINES], *more])


def _locate(program: CudaProgram, line: int) -> str:
    """Where a line of the source is written: in its file, or in a literal of a Python file."""
    if program.path is not None:
        return f"{program.path}:{line}"
    source = [text.strip() for text in program.text.split("\n")]
    for file in _python_files(program) if line <= len(source) and source[line - 1] else ():
        written = linecache.getlines(file)
        # Each line of the file that contains the wanted text suggests where the string literal
        # starts. Score each such start by how many lines of the source match from there.
        votes = collections.Counter[int]()
        wanted = source[line - 1].partition("\\")[0].partition("{")[0].strip() or source[line - 1]
        for shift in (i - (line - 1) for i, text in enumerate(written) if wanted in text):
            votes[shift] = sum(
                bool(text) and 0 <= i + shift < len(written) and text in written[i + shift]
                for i, text in enumerate(source)
            )
        if votes:
            best = max(votes, key=lambda s: (votes[s], -abs(s - program.site.line)))
            if 2 * votes[best] >= sum(map(bool, source)):
                return f"{file}:{line + best}"
    return f"line {line} of the source given at {program.site}"


def _python_files(program: CudaProgram) -> Iterator[str]:
    """The Python files that may contain the source as a string literal.

    First come the user's modules that hold it as a global, then the file that made the kernel.
    """
    text = program.text
    for module in [*sys.modules.values()]:
        names = getattr(module, "__dict__", {})
        file = names.get("__file__")
        is_users = isinstance(file, str) and is_user_file(file)
        if is_users and any(type(value) is str and value == text for value in [*names.values()]):
            yield str(file)
    yield program.site.file
