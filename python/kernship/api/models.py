"""Turns what a user passes as a model into a function that can be traced, with a name."""

import functools
import inspect
import io
import types
from collections.abc import Callable
from typing import Any

import torch

from ..errors import ArgumentError, ArgumentTypeError, refusal, summary
from ..frontends.plugins import as_function
from ..tracing import internals


def as_model(given: Any) -> Callable[..., Any]:
    """`given` itself, unless it is a kernel, TorchScript or the result of torch.compile."""
    if isinstance(given, type) and issubclass(given, torch.nn.Module):
        raise refusal(
            f"{given.__name__} is a class; pass an instance of it", kind=ArgumentTypeError
        )
    given = internals.uncompiled(given)
    if isinstance(given, torch.export.ExportedProgram):
        return given.module()
    if isinstance(given, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return _unoptimised(given)
    model: Callable[..., Any] = as_function(given)
    return model


def name_of(model: object) -> str:
    name = getattr(model, "__name__", None)
    return name if isinstance(name, str) else type(model).__name__


def check_text(name: object) -> None:
    if not isinstance(name, str):
        advice = "; pass all example arguments as one tuple" * isinstance(name, torch.Tensor)
        raise refusal(
            f"the name must be text, got {type(name).__name__}{advice}", kind=ArgumentTypeError
        )
    if name.encode(errors="replace").decode() != name:
        raise refusal(f"the name {name!a} is not valid Unicode", kind=ArgumentError)


def _unoptimised(script: Any) -> Callable[..., Any]:
    """Run TorchScript one operator at a time, so that a trace sees each.

    Code that has run a few times keeps a fused plan, and always uses it. So this runs a copy.
    """
    try:
        torch.jit.save(script, stored := io.BytesIO())
        stored.seek(0)
        copy = torch.jit.load(stored)
        graph, parameters = copy.forward.inlined_graph, copy.forward.schema.arguments
    except (RuntimeError, AttributeError) as error:
        raise refusal(
            f"this TorchScript cannot be exported; pass the module that it was made from "
            f"({summary(error)})"
        ) from error
    for attribute in _written_attributes(graph):
        raise refusal(
            f"this TorchScript changes its attribute {attribute}, so the next call would differ; "
            "keep that state in a buffer, and update it in place"
        )

    is_module = isinstance(script, torch.jit.ScriptModule)
    if is_module:
        _share_tensors(script, copy)

    def forward(module: Any, *args: Any) -> Any:
        with torch.jit.optimized_execution(False):
            return module(*args)

    forward.__name__ = copy.original_name if is_module else script.name
    forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(
                parameter.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=None if parameter.has_default_value() else inspect.Parameter.empty,
            )
            for parameter in parameters
            if not parameter.kwarg_only
        ]
    )
    return types.MethodType(forward, copy)


def _share_tensors(script: Any, copy: Any) -> None:
    """Give a module's copy the same weights and buffers, so that `verify` sees them change."""
    for named in (script.named_parameters, script.named_buffers):
        for path, tensor in named(remove_duplicate=False):
            *owners, name = path.split(".")
            setattr(functools.reduce(getattr, owners, copy), name, tensor)


def _written_attributes(graph: Any) -> list[str]:
    """The attributes that a TorchScript graph assigns, and its lists and dicts that it changes."""

    def is_changed(value: Any) -> bool:
        if not isinstance(value.type(), torch.ListType | torch.DictType | torch.TupleType):
            return False
        users = [use.user for use in value.uses() if use.offset == 0]
        inner = (output for user in users for output in user.outputs())
        return any("!" in user.schema() for user in users) or any(map(is_changed, inner))

    changed = (node for node in graph.findAllNodes("prim::GetAttr") if is_changed(node.output()))
    return [node.s("name") for node in (*graph.findAllNodes("prim::SetAttr"), *changed)]
