"""Calls with arrays of other libraries, such as CuPy and JAX, through plain DLPack.

Each DLPack exchange makes the consumer's stream wait for the producer's. So the launches run after
the work that made the inputs, and the library's later work runs after the launches.
"""

import collections
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._native import Leaf
from ...errors import ArgumentError, ArgumentTypeError, refusal, summary
from ...runtime import callee, containers
from ...support import forks
from .arguments import Arguments, is_foreign
from .variants import Variants

# The inputs of calls that may still be running, each with a CUDA event that marks the call's end.
# The other library knows nothing of our stream, and may reuse an input's memory once we release it.
_in_flight: collections.deque[tuple[Any, list[Any]]] = collections.deque()
_in_flight_lock = forks.lock()


def _importer(array: Any, name: str) -> Callable[[Any], Any]:
    """The `from_dlpack` function of the library that `array` belongs to."""
    if hasattr(array, "__array_namespace__"):
        library = array.__array_namespace__()
    else:
        library = sys.modules.get(type(array).__module__.partition(".")[0])
    importer: Callable[[Any], Any] | None = getattr(library, "from_dlpack", None)
    if importer is None:
        raise refusal(
            f"the library of {name}, a {type(array).__name__}, has no from_dlpack",
            kind=ArgumentTypeError,
        )
    return importer


def _is_writable(array: Any) -> bool:
    # JAX's arrays are immutable, but do not say so through DLPack.
    immutable = type(array).__module__.partition(".")[0] in ("jax", "jaxlib")
    return not immutable and getattr(getattr(array, "flags", None), "writeable", True)


def _as_tensor(array: Any, name: str) -> torch.Tensor:
    # PyTorch aborts the process on a negative stride.
    if min(getattr(array, "strides", ()), default=0) < 0:
        raise refusal(f"{name} has a negative stride; pass a copy", kind=ArgumentError)
    try:
        return torch.from_dlpack(array)
    except Exception as error:
        raise refusal(
            f"{name} cannot be taken through DLPack: {summary(error)}", kind=ArgumentError
        ) from error


def _hold_until_done(device: torch.device, inputs: list[Any]) -> None:
    done = torch.cuda.current_stream(device).record_event()
    with _in_flight_lock:
        while _in_flight and _in_flight[0][0].query():
            _in_flight.popleft()
        _in_flight.append((done, inputs))


def call(variants: Variants, call: Arguments) -> Any:
    """Run a call with foreign arrays. New results are arrays of the first such input's library."""
    arrays = {i: leaf for i, leaf in enumerate(call.leaves) if is_foreign(leaf)}
    importers = {i: _importer(array, call.names[i]) for i, array in arrays.items()}
    tensors = {id(array): _as_tensor(array, call.names[i]) for i, array in arrays.items()}
    call.leaves = [tensors.get(id(leaf), leaf) for leaf in call.leaves]
    variant = variants.find(call)
    slots = call.positions(Leaf.Tensor)
    # Without a variant the Python function runs, and it may write any of its inputs.
    written = [slots[i] for i in callee.written_inputs(variant.op._data)] if variant else slots
    for i in filter(arrays.__contains__, written):
        if not _is_writable(arrays[i]):
            does = "writes" if variant else "runs as plain Python here, and may write"
            raise refusal(
                f"{variants.name} {does} {call.names[i]}, which is immutable", kind=ArgumentError
            )
    result = variants.run_with(variant, call)
    for i in filter(arrays.__contains__, written):
        importers[i](call.leaves[i])
    first = next(iter(arrays))
    if call.leaves[first].is_cuda:
        _hold_until_done(call.leaves[first].device, [*tensors.values()])
    originals = {id(call.leaves[i]): array for i, array in arrays.items()}

    def handed_back(tensor: torch.Tensor) -> Any:
        return originals[id(tensor)] if id(tensor) in originals else importers[first](tensor)

    return containers.with_tensors(result, handed_back)
