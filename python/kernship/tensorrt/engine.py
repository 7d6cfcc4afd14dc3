"""A TensorRT engine that runs on PyTorch's buffers, on the caller's stream."""

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import FormatError, UnsupportedError
from ..runtime import random
from ..serving import checksums
from ..support import cache, forks, log
from . import builder, reading
from .process import process
from .recipe import EngineRecipe

# TensorRT requires this alignment, in bytes, of every GPU address that it is given.
_ALIGNMENT = 256

type Shape = tuple[int, ...]


class Engine:
    """Loads the engine for this GPU and TensorRT, and builds it if there is none that loads."""

    def __init__(self, path: Path, device: torch.device, tf32: bool, is_random: bool) -> None:
        recipe = EngineRecipe(path, device, tf32)
        self._new_random_state = random.state_maker(device) if is_random else None
        self._process, self._device, self._lock = process(), device, forks.lock()
        self._state, self._aliased = recipe.manifest.state, recipe.aliased
        self._alignment = _ALIGNMENT if builder.on_gpu(device) else 1
        with builder.on_device(device), self._process.reporting() as failure:
            try:
                self._runtime = self._process.trt.Runtime(self._process.logger)
            except TypeError:  # how the bindings report a null runtime
                raise failure("cannot start") from None
            self.path, self._engine = self._load(recipe)
            if self._engine is None:
                raise failure(f"cannot load {self.path}")
            self._context = self._engine.create_execution_context()
            if self._context is None:
                raise failure(f"cannot prepare {recipe.manifest.name} to run")
        self._shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] = {}
        # An address for empty tensors: TensorRT treats a null one as never set, even for them.
        self._nowhere = torch.empty(16, device=device)
        self._finished = torch.cuda.Event() if builder.on_gpu(device) else None
        if self._finished is not None:
            # A context must outlive the work that it has enqueued.
            weakref.finalize(self, lambda e, _: e.synchronize(), self._finished, self._context)

    def _load(self, recipe: EngineRecipe) -> tuple[Path, Any]:
        """Load the engine from the export's folder or from the cache, or else build it."""
        trt = self._process.trt
        beside, cached = recipe.path.parent, cache.TENSORRT.path(recipe.stem).parent
        found = [path for f in (beside, cached) for path in checksums.engines_named(f, recipe.stem)]
        for path in found:
            try:
                checksums.check_engine(path)
            except FormatError:
                log.note(f"TensorRT cannot load {path}: its checksum does not match")
                continue
            if (engine := reading.deserialize(trt, self._runtime, path)) is not None:
                return path, engine
            log.note(f"TensorRT cannot load {path}")
        built = builder.build(recipe, beside if os.access(beside, os.W_OK) else cached)
        engine = reading.deserialize(trt, self._runtime, built)
        for path in {*found} - {built} if engine is not None else ():
            with contextlib.suppress(OSError):  # its folder may be read-only
                path.unlink()
        return built, engine

    def run(
        self,
        inputs: Mapping[str, torch.Tensor],
        carriers: Mapping[str, Shape],
        outputs: Mapping[str, torch.Tensor],
        state: Sequence[torch.Tensor],
    ) -> None:
        """Run the engine, writing into `outputs`. The arguments are as for `OnnxSession.run`.

        All tensors are contiguous; those in `state` are both inputs and outputs.
        """
        if self._finished is not None and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "an engine's memory is shared between calls, and unsafe in your CUDA graph"
            )
        sources = {
            name: tensor.detach().clone() if tensor.data_ptr() % self._alignment else tensor
            for name, tensor in inputs.items()
        }
        targets = dict(outputs)
        for old, new in self._state.items():
            # TensorRT assumes that inputs and outputs do not overlap unless a plugin declares the
            # alias. Any other state is written to a new tensor, and copied back below.
            targets[new] = sources[old] if new in self._aliased else torch.empty_like(sources[old])
        with self._lock, builder.on_device(self._device), self._process.reporting() as failure:
            shapes = {name: tuple(tensor.shape) for name, tensor in sources.items()}
            self._set_shapes(shapes | dict(carriers), targets, failure)
            nowhere = self._nowhere.data_ptr()
            addresses = {name: t.data_ptr() or nowhere for name, t in (sources | targets).items()}
            for name, address in (addresses | dict.fromkeys(carriers, nowhere)).items():
                if self._addresses.get(name) != address:
                    if not self._context.set_tensor_address(name, address):
                        raise failure(f"rejects the address of {name}")
                    self._addresses[name] = address
            with random.lending(self._new_random_state() if self._new_random_state else None):
                succeeded = self._enqueue()
            if (cause := self._process.plugin_error()) or not succeeded:
                raise failure("failed", cause)
        for name in self._state.values():
            if targets[name] is not outputs[name]:
                outputs[name].detach().copy_(targets[name])

    def _set_shapes(
        self, shapes: dict[str, Shape], outputs: Mapping[str, torch.Tensor], failure: Any
    ) -> None:
        if shapes == self._shapes:
            return
        self._shapes = {}
        for name, shape in shapes.items():
            if not self._context.set_input_shape(name, shape):
                raise failure(f"rejects the shape {[*shape]} of {name}")
        for name, tensor in outputs.items():
            # If TensorRT inferred another shape than ours, it would write outside the tensor.
            shape = tuple(self._context.get_tensor_shape(name))
            if shape != tensor.shape:
                raise failure(f"gives {name} the shape {[*shape]} instead of {[*tensor.shape]}")
        self._shapes = shapes

    def _enqueue(self) -> bool:
        if self._finished is None:
            return bool(self._context.execute_async_v3(0))
        # The context has one set of intermediate tensors, so runs on different streams take turns.
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._finished)
        try:
            return bool(self._context.execute_async_v3(stream.cuda_stream))
        finally:
            self._finished.record(stream)
