"""Runs one conformance case on one back end, and provides the helpers that cases use."""

import contextlib
import importlib.util
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from ... import emulation
from ...api.capture import capture
from ...api.compiler import compile
from ...api.loading import load
from ...errors import Error, site_of
from ...runtime.op import Op
from ...runtime.tensors import arch_of, device_of, scratch_copies
from ...support import trees
from ...tensorrt.release import import_tensorrt

BACKENDS = ("op", "native", "onnx", "onnx-graph", "tensorrt")


class InapplicableError(Exception):
    """The case needs something that this back end or machine lacks."""


class Target:
    """The back end under test. A case uses it to make inputs, export functions and check them."""

    def __init__(self, backend: str, folder: Path) -> None:
        self.backend, self._folder = backend, folder
        self.device = device_of([], [])
        self.emulated = emulation.active_arch() is not None
        self.arch = emulation.active_arch() or arch_of(self.device)
        self.listing = ""  # what the latest export reported about itself
        self._generator = torch.Generator().manual_seed(0)
        if backend == "onnx-graph":
            self.need_gpu()
        if backend == "tensorrt":
            if importlib.util.find_spec("tensorrt") is None:
                raise InapplicableError("needs TensorRT")
            if not getattr(import_tensorrt(), "emulated", False):
                self.need_gpu()

    def need_gpu(self) -> None:
        if self.emulated:
            raise InapplicableError("needs a GPU")

    def need_models(self) -> None:
        """Skip the case on the "op" back end, which holds no weights."""
        if self.backend == "op":
            raise InapplicableError("has weights, which a captured op cannot hold")

    def need_op(self) -> None:
        """Skip the case unless the back end runs a standalone op, from `kernship.capture`."""
        if self.backend != "op":
            raise InapplicableError("concerns an op from kernship.capture")

    def randn(self, *sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(sizes, generator=self._generator).to(self.device, dtype)

    def export(
        self, function: Callable[..., Any], *inputs: Any, **options: Any
    ) -> Callable[..., Any]:
        """Export the function, load it back from disk, and return a callable that runs it."""
        place = Path(tempfile.mkdtemp(dir=self._folder))
        if self.backend == "op":
            capture(function, inputs, **options).save(place / "case.ksop")
            op = Op.load(place / "case.ksop")
            self.listing = op.describe()
            return op
        try:
            backend = self.backend.removesuffix("-graph")
            compile(function, inputs, "case", [backend], out_dir=place, **options)
        except Error as error:
            if lack := re.search(r"\w+, which needs TensorRT 10", str(error)):
                raise InapplicableError(f"uses {lack[0]}") from None
            raise
        compiled, graph = load(place), self.backend == "onnx-graph"
        self.listing = "\n".join(compiled.notes)
        return lambda *args: compiled.run(args, cuda_graph=graph)

    def agrees(
        self,
        exported: Callable[..., Any],
        eager: Callable[..., Any],
        plain: Callable[..., Any],
        *inputs: Any,
        tolerance: float = 1e-5,
        same_bits: bool = True,
    ) -> None:
        """Assert that `exported` gives the same results and input updates as two references.

        `eager` launches the same Triton kernels eagerly, and must match bit for bit unless
        `same_bits` is false. `plain` uses only PyTorch, and must match within `tolerance`.
        """

        def results(function: Callable[..., Any]) -> list[torch.Tensor]:
            tensors = [item for item in inputs if isinstance(item, torch.Tensor)]
            copies = scratch_copies(tensors, self.device)
            remaining = iter(copies)
            arguments = [next(remaining) if isinstance(i, torch.Tensor) else i for i in inputs]
            return [*trees.leaves(function(*arguments)), *copies]

        with torch.no_grad():
            actual = results(exported)
            exact = 0.0 if same_bits else tolerance
            for expected, allowed in ((results(eager), exact), (results(plain), tolerance)):
                torch.testing.assert_close(actual, expected, rtol=allowed, atol=allowed)


def expect(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(f"expected that {what}")


def exact(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def refused(cause: str) -> Iterator[None]:
    """Assert that the block raises a kernship Error whose message matches the regex `cause`."""
    try:
        yield
    except Error as error:
        expect(re.search(cause, str(error)), f"the refusal matches {cause!r}; it is: {error}")
    else:
        raise AssertionError(f"expected a refusal that matches {cause!r}")


def dim(name: str, high: int, low: int = 1) -> Any:
    return torch.export.Dim(name, min=low, max=high)


class ConformanceCase:
    """A decorator that turns a function, which takes a `Target`, into a conformance case."""

    def __init__(self, check: Callable[[Target], None]) -> None:
        self.name, self.check = check.__name__, check


@dataclass(frozen=True)
class Outcome:
    """The result of one case on one back end."""

    case: str
    backend: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float


def run_case(case: ConformanceCase, backend: str) -> Outcome:
    """Runs on the GPU, or emulated within `kernship.emulate()`."""
    began = time.monotonic()
    status: Literal["passed", "failed", "skipped"] = "passed"
    detail = ""
    with tempfile.TemporaryDirectory(prefix="kernship-") as folder:
        try:
            case.check(Target(backend, Path(folder)))
        except InapplicableError as reason:
            status, detail = "skipped", str(reason)
        except Exception as failure:
            status, detail = (
                "failed",
                f"{site_of(failure).short}: {type(failure).__name__}: {failure}",
            )
    return Outcome(case.name, backend, status, detail, round(time.monotonic() - began, 2))
