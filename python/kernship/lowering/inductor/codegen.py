"""Calls Inductor's code generator, with no GPU and no compiler.

This file and `corrections` hold the uses of Inductor's private names.
"""

import contextlib
import functools
import importlib
import logging
import pkgutil
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
import torch._inductor.scheduler
import torch.utils._triton
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, ir, lowering
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.runtime import hints, triton_heuristics
from torch._inductor.virtualized import V

from ...support.archs import ARCHS
from ...support.patching import Patches
from ...tracing import internals
from .. import builtin, primitives
from ..builtin import layouts
from . import corrections

# What every generated kernel's module starts with.
KERNEL_IMPORTS = """\
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""

_SETTINGS = {
    # Compute what eager computes.
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "assert_indirect_indexing": True,
    "fallback_random": False,
    "use_fast_math": False,
    "triton.codegen_upcast_to_fp32": True,
    "do_not_emit_runtime_assertions": False,
    "align_random_eager": False,
    "use_rand4x": False,
    # Generate only allocations, views and plain launches. The op plans its own memory.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    "comprehensive_padding": False,
    "layout_optimization": False,
    "memory_planning": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "scalar_asserts": False,
    "nan_asserts": False,
    "cpp_wrapper": False,
    "graph_partition": False,
    "combo_kernels": False,
    "triton.cooperative_reductions": False,
    "triton.mix_order_reduction": False,
    "triton.multi_kernel": 0,
    "triton.enable_pdl": False,
    "triton.native_matmul": False,
    "triton.use_block_ptr": False,
    "triton.use_tensor_descriptor": False,
    "triton.unique_kernel_names": True,
    "triton.descriptive_names": "inductor_node",
    # Compile and time nothing.
    "compile_threads": 1,
    "benchmark_fusion": False,
    "benchmark_harness": False,
    "benchmark_kernel": False,
    "max_autotune": False,
    "triton.autotune_at_compile_time": False,
}


def _packed(x: Any, order: Sequence[int], shape: Sequence[Any]) -> Any:
    """Inductor's part of `layouts.packed`."""
    if isinstance(x.data, ir.StorageBox):
        x.realize()  # so that other readers of `x` use this tensor too, and no second one is stored
    wanted = layouts.dense_strides(x.get_size(), order)
    storage, old = ir.as_storage_and_layout(ir.ExternKernel.require_exact_strides(x, wanted))
    for size, stride, dense in zip(old.size, old.stride, wanted, strict=True):
        if not V.graph.sizevars.statically_known_leq(size, 1):
            V.graph.sizevars.check_equals(stride, dense)  # Inductor compared only typical values
    sizes, strides = ([*map(sympy.sympify, n)] for n in (shape, layouts.dense_strides(shape)))
    layout = ir.FixedLayout(old.device, old.dtype, sizes, strides, old.offset)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Ours, then Inductor's, then PyTorch's for the operators that Inductor would leave to ATen."""
    for module in pkgutil.iter_modules(builtin.__path__):
        importlib.import_module(f"{builtin.__name__}.{module.name}")
    for name in primitives.PRIMITIVES:
        lowering.make_fallback(getattr(getattr(torch.ops, primitives.NAMESPACE), name).default)
    lowering.lowerings[layouts.packed] = _packed
    native = {op for op, f in lowering.lowerings.items() if not hasattr(f, "_is_fallback_handler")}
    table = {op: f for op, f in torch._decomp.decomposition_table.items() if op not in native}
    table |= select_decomp_table()

    def first_that_applies(*functions: Any) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            results = (function(*args, **kwargs) for function in functions if function)
            return next((r for r in results if r is not NotImplemented), NotImplemented)

        return decompose

    ours = primitives.DECOMPOSITIONS
    return table | {op: first_that_applies(f, table.get(op)) for op, f in ours.items()}


@contextlib.contextmanager
def targeting(arch: int, multiprocessors: int, wide: bool) -> Iterator[Patches]:
    """Set Inductor up to generate code for a GPU that need not be present.

    With `wide`, kernels index in 64 bits. Otherwise they may use 32, under a guard. Yields the
    patches that describe that GPU, which must be lifted to use a real one.
    """
    major, minor = divmod(arch, 10)
    shared = {
        "multi_processor_count": multiprocessors,
        "major": major,
        "regs_per_multiprocessor": 65536,
        "max_threads_per_multi_processor": 2048 if minor == 0 and major < 12 else 1536,
        "max_threads_per_block": 1024,
        "warp_size": 32,
    }
    described = hints.DeviceProperties(type="cuda", index=0, cc=arch, **shared)
    properties = types.SimpleNamespace(
        name=ARCHS[arch].card,
        minor=minor,
        gcnArchName="",
        total_memory=80 << 30,
        shared_memory_per_block_optin=ARCHS[arch].shared_bytes,
        **shared,
    )
    answers: list[tuple[Any, str, object]] = [
        (torch.cuda, "get_device_properties", properties),
        (torch.cuda, "get_device_capability", (major, minor)),
        (CudaInterface, "get_device_properties", properties),
        (CudaInterface, "get_compute_capability", arch),
        (hints.DeviceProperties, "create", described),
        (torch._inductor.scheduler, "has_triton", True),
        (torch.utils._triton, "triton_hash_with_backend", ""),
        # The blocks of a split scan wait for each other, which the emulator cannot do.
        (ir.Scan, "num_splits", (hints.ReductionHint.DEFAULT, 1)),
        *([(SIMDScheduling, "can_use_32bit_indexing", False)] if wide else []),
    ]
    with (
        Patches(threading.get_ident()) as patches,
        internals.unobserved(),
        torch._guards.tracing(None),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled() else Patches(),
        enable_python_dispatcher(),
    ):
        patches.enter(warnings.catch_warnings(action="ignore"))
        _configure(patches)
        internals.quieten_fakes(patches)
        # Inductor asks for the range of a quotient of sizes, and does without if there is none.
        patches.set(logging.getLogger("torch.utils._sympy.interp"), "disabled", True)
        # Even a hidden progress bar starts a thread for good, which makes every later trace slower.
        patches.set_confined(torch.fx.interpreter, "tqdm", torch.hub._Faketqdm)
        corrections.apply(patches)
        for owner, name, answer in answers:
            patches.set_confined(owner, name, functools.partial(_answer, answer))
        yield patches


def _configure(patches: Patches) -> None:
    """Apply `_SETTINGS` on this thread only, since another may be in `torch.compile`."""
    known, thread, kind = config.get_config_copy(), threading.get_ident(), type(config)
    ours = {name: value for name, value in _SETTINGS.items() if name in known}
    read, write = kind.__getattr__, kind.__setattr__

    def get(module: Any, name: str) -> Any:
        is_ours = name in ours and threading.get_ident() == thread
        return ours[name] if is_ours else read(module, name)

    def put(module: Any, name: str, value: object) -> None:
        if name in known and threading.get_ident() == thread:
            ours[name] = value
        else:
            write(module, name, value)

    patches.set(kind, "__getattr__", get)
    patches.set(kind, "__setattr__", put)


def _answer(answer: object, /, *_: object, **__: object) -> object:
    return answer


def generate(
    module: torch.fx.GraphModule, inputs: Sequence[Any], mode: Any, strides: Sequence[Any]
) -> str:
    """The source of a Python module that runs the graph. `strides` are those of its outputs."""
    view_to_reshape(module)
    output = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = [*range(len(strides))]
    output.meta["original_output_strides"] = [*map(tuple, strides)]
    with V.set_fake_mode(mode), DebugContext():
        graph = corrections.BoundedLowering(
            module, inputs, shape_env=mode.shape_env, is_inference=True
        )
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            return str(graph.codegen()[0].value)


def read_decorator(code: types.CodeType) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    """Evaluate a generated kernel's decorator.

    Returns the configs that Inductor would time, and its descriptions of the kernel for Triton and
    for itself.
    """

    def collect(_: object, configs: list[Any], triton_meta: Any, *__: Any, **named: Any) -> Any:
        return triton_heuristics.unique_configs(configs), triton_meta, named["inductor_meta"]

    with Patches(threading.get_ident()) as patches:
        patches.set_confined(triton_heuristics, "cached_autotune", collect)
        found: tuple[list[Any], dict[str, Any], dict[str, Any]] = eval(
            code, {**vars(hints), "triton_heuristics": triton_heuristics}
        )
        return found
