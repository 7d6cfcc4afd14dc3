"""`kernship.capture`."""

from collections.abc import Callable
from typing import Any

from ..assembly.analysis import analyse
from ..assembly.function import assemble, op_options
from ..runtime.op import Op
from ..support import log
from ..support.archs import ArchNames
from ..tracing.declared import DeclaredSizes
from .models import as_model, check_text, name_of


def capture(
    wrapper: Callable[..., Any],
    inputs: tuple[Any, ...],
    dynamic_shapes: Any = None,
    archs: ArchNames | None = None,
    name: str | None = None,
) -> Op:
    """Trace a function that launches kernels and uses PyTorch's operators into one op.

    `inputs` are example arguments; CPU tensors will do. Floats among them may change between calls,
    and so may the sizes and integers that `dynamic_shapes` declares. `archs` defaults to this GPU.
    """
    wrapper = as_model(wrapper)
    if name is not None:
        check_text(name)
    with analyse(wrapper, inputs, op_options(DeclaredSizes(dynamic_shapes), archs)) as analysis:
        title = name or name_of(wrapper)
        op = assemble(analysis, title)
        for note in analysis.notes():
            log.note(f"{title}: {note}")
    return op
