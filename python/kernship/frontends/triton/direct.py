"""What a launch returns during capture, in place of a compiled kernel."""

from collections.abc import Callable, Mapping
from typing import Any

from ...errors import refusal
from ..recorder import current_recorder
from . import internals
from .binaries import TritonBinary


class StandIn:
    """Stands in for the `CompiledKernel` that a Triton launch returns.

    `stand_in[grid](...)` is an ordinary launch with the same constexprs and options. It is thus
    specialised for the arguments that it really gets, and still works if a cache keeps the stand-in
    past the capture.
    """

    def __init__(
        self,
        kernel: Any,
        constants: Mapping[str, Any],
        options: Mapping[str, Any],
        compiled: Callable[[], TritonBinary] | None = None,
    ) -> None:
        self._kernel, self._constants, self._options = kernel, constants, options
        self._compiled = compiled

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: object = None) -> None:
            names = self._kernel.arg_names
            if len(args) != len(names):  # the constexprs may be left out
                names = [name for name in names if name not in self._constants]
            named = {**self._options, **dict(zip(names, args, strict=True)), **self._constants}
            self._kernel.run(grid=grid, warmup=False, **named)

        return launch

    def _init_handles(self) -> None:
        """There is no module to load."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._compiled is None or name not in ("metadata", "n_regs"):
            raise refusal(f"reading .{name} of a compiled kernel cannot be exported")
        compiled = self._compiled()
        # These two vary among the specialisations, of which only the example's is at hand.
        if name == "n_regs":
            count = internals.register_count(compiled.kernel.cubin)
            return _estimated("a kernel's n_regs", count)
        shared = _estimated("a kernel's shared memory", compiled.metadata.shared)
        return compiled.metadata._replace(shared=shared)


def _estimated(what: str, value: int) -> int:
    recorder = current_recorder()
    return recorder.estimated(what, value) if recorder else value
