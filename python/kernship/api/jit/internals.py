"""Every use of PyTorch's private API that a jitted call needs under torch.compile or export."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import eval_frame, symbolic_convert, variables
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.fx import _symbolic_trace

from ...support.patching import Patches


def _graph() -> Any:
    return getattr(getattr(symbolic_convert.tls, "current_tx", None), "output", None)


def is_reading_code() -> bool:
    """Whether Dynamo is going through the user's code, as opposed to compiling a finished graph."""
    return _graph() is not None and not _graph().should_exit


def never_compile(function: Callable[..., Any]) -> None:
    """When `function` is called outside a graph, Dynamo leaves it and all that it calls alone."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


@contextlib.contextmanager
def plain_modules() -> Iterator[None]:
    """Lift the patches with which torch.export follows every use of a module, in any thread."""
    with Patches() as patches:
        if getattr(torch.nn.Module.__call__, "__globals__", None) is vars(_symbolic_trace):
            patches.set(torch.nn.Module, "__call__", _symbolic_trace._orig_module_call)
            patches.set(torch.nn.Module, "__getattr__", _symbolic_trace._orig_module_getattr)
        yield


def add_guard(holds: Callable[[], bool], text: str) -> None:
    """Have the graph that is being traced compiled again whenever `holds` returns False."""

    def create(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [text], guard.user_stack)

    install_guard(GlobalStateSource().make_guard(create))


def pending_writes() -> tuple[set[int], set[str]]:
    """The ids of the objects that the traced code has changed so far, and the globals' names.

    Dynamo makes these changes only after the whole graph has run.
    """
    effects, objects, names = _graph().side_effects, set[int](), set[str]()
    for key, variable in effects.id_to_variable.items():
        if variable.mutation_type is not None and effects.is_modified(variable):
            objects.add(key)
            if isinstance(variable, variables.NewGlobalVariable | variables.PythonModuleVariable):
                names.update(effects.store_attr_mutations.get(variable, ()))
    return objects, names
