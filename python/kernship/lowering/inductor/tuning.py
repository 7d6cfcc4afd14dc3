"""Chooses among the block sizes that Inductor proposes for a kernel, by timing them on a GPU."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from ...errors import summary
from ...frontends.triton.tuning import stored_position
from ...ir.events import Buffer, View
from ...runtime import timing
from ...support import cache, log
from ...symbolic.functions import Expr
from .kernels import GeneratedKernel

# The total size of tensors for which a trial is made. With less, all configs take the same time.
_BYTES = range(4 << 20, 2 << 30)


def choose(
    arch: int,
    gpu: torch.device | None,
    value: Callable[[Expr], Any],
    kernel: GeneratedKernel,
    arguments: Mapping[str, Any],
) -> Mapping[str, Any]:
    """The fastest config, from the disk cache or from trials on `gpu`; or else the first.

    `value` evaluates an expression at the sizes to tune for. A kernel that checks indices is not
    tried, because made-up indices could fail the check, and that would end the CUDA context.
    """
    configs = kernel.configs
    if len(configs) == 1 or configs[0]["debug"]:
        return configs[0]
    extents = [int(value(n)).bit_length() for name, n in arguments.items() if "numel" in name]
    identity = repr((triton.__version__, kernel.function.src, kernel.types, extents, configs))
    key = f"sm_{arch}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    if (position := stored_position(key, len(configs))) is not None:
        return configs[position]
    room = _room(arguments, value)
    if gpu is None or sum(room.values()) not in _BYTES or torch.cuda.is_current_stream_capturing():
        return configs[0]
    name = kernel.function.__name__
    try:
        with torch.cuda.device(gpu):
            position = _fastest(kernel, arguments, value, room, gpu)
    except Exception as failure:
        log.note(f"could not tune {name}: {summary(failure)}")
        return configs[0]
    record = {"kernel": name, "position": position, "config": str(configs[position])}
    cache.TUNING.store(key, json.dumps(record).encode(), "the result of tuning", log.note)
    return configs[position]


def _room(arguments: Mapping[str, Any], value: Callable[[Expr], Any]) -> dict[Buffer, int]:
    """The bytes that a launch can reach in each of its buffers."""
    views = [item for item in arguments.values() if isinstance(item, View)]
    room = {view.buffer: 0 for view in views}
    for view in views:
        reach = sum((n - 1) * stride for n, stride in zip(view.sizes, view.strides, strict=True))
        end = value(view.offset + (reach + 1) * view.dtype.itemsize)
        room[view.buffer] = max(room[view.buffer], end)
    return room


def _fastest(
    kernel: GeneratedKernel,
    arguments: Mapping[str, Any],
    value: Callable[[Expr], Any],
    room: Mapping[Buffer, int],
    gpu: torch.device,
) -> int:
    memory = {b: torch.zeros(size + 16, dtype=torch.uint8, device=gpu) for b, size in room.items()}
    values = [
        triton.reinterpret(memory[item.buffer][value(item.offset) :], item.dtype)
        if isinstance(item, View)
        else value(item)
        for item in arguments.values()
    ]

    def launch(config: Mapping[str, Any], warmup: bool = False) -> None:
        grid = tuple(map(value, kernel.grid(arguments, config)))
        with torch.cuda.device(gpu):
            kernel.function.run(*values, grid=grid, warmup=warmup, **config)

    trials = {i: functools.partial(launch, config) for i, config in enumerate(kernel.configs)}
    trials[0](warmup=True)
    with ThreadPoolExecutor() as pool:
        [*pool.map(lambda trial: trial(warmup=True), trials.values())]
    times = timing.measure(trials, timing.CudaClock(), warmup_ms=2, rep_ms=20)
    return min(times, key=lambda position: times[position].us)
