"""`kernship.capture`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..assembly.analysis import analyse
from ..assembly.function import assemble, op_options
from ..frontends.plugins import as_function
from ..runtime.op import Op
from ..support import log
from ..tracing.declared import DeclaredSizes


def capture(
    wrapper: Callable[..., Any],
    inputs: tuple[Any, ...],
    dynamic_shapes: Any = None,
    archs: Sequence[str] | None = None,
    name: str | None = None,
) -> Op:
    """Trace a function that launches kernels and uses PyTorch's operators into one op.

    `inputs` are example arguments; CPU tensors will do. Floats among them may change between calls,
    and so may the sizes and integers that `dynamic_shapes` declares. `archs` defaults to this GPU.
    """
    wrapper = as_function(wrapper)
    with analyse(wrapper, inputs, op_options(DeclaredSizes(dynamic_shapes), archs)) as analysis:
        title = name or getattr(wrapper, "__name__", type(wrapper).__name__)
        op = assemble(analysis, title)
        for note in analysis.notes():
            log.note(f"{title}: {note}")
    return op
