"""Finds from a kernel's IR which parameters it may write through. If unsure, it says written."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .internals import Operation

# These use a pointer, but neither write through it nor return one derived from it.
_READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather", "tt.print", "tt.assert"}
_WRITES = {
    "tt.store",
    "tt.atomic_rmw",
    "tt.atomic_cas",
    "tt.descriptor_store",
    "tt.descriptor_reduce",
    "tt.descriptor_scatter",
}
# These only compute their results from their operands.
_PURE = {
    f"tt.{name}"
    for name in [
        "addptr",
        "advance",
        "bitcast",
        "broadcast",
        "cat",
        "expand_dims",
        "gather",
        "int_to_ptr",
        "join",
        "make_tensor_ptr",
        "make_tensor_descriptor",
        "ptr_to_int",
        "reshape",
        "splat",
        "split",
        "trans",
        "unsplat",
    ]
}
_ENDS = {"scf.yield", "scf.condition", "tt.return"}


class _Flow:
    """A data-flow graph of the IR: for each value, the values that it is derived from."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.sources: dict[int, set[int]] = defaultdict(set)
        self.written: set[int] = set()
        self.read: set[int] = set()  # the values that are used for more than a store's address
        self.regions: dict[int, list[Operation]] = defaultdict(list)
        for op in operations:
            self.regions[op.region].append(op)
        self.functions = {op.symbol: op.regions[0] for op in operations if op.name == "tt.func"}
        for op in operations:
            self._follow(op)

    def args(self, region: int) -> tuple[int, ...]:
        return self.regions[region][0].block_args if self.regions[region] else ()

    def _pair(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        # Pair from the end: a loop's bounds, counter and condition precede the values it carries.
        for target, source in zip(reversed(targets), reversed(sources), strict=False):
            self.sources[target].add(source)

    def _pair_ends(self, targets: Sequence[int], region: int) -> None:
        """Derive `targets` from the values that `region` yields or returns."""
        for op in self.regions[region]:
            if op.name in _ENDS:
                self._pair(targets, op.operands)

    def _follow(self, op: Operation) -> None:
        if op.name in _WRITES:
            self.written.update(op.operands)  # a pointer that is stored has escaped, too
            self.read.update(op.operands[op.name == "tt.store" :])
        elif op.name == "scf.for":
            carried = self.args(op.regions[0])[1:]
            for targets in (carried, op.results):
                self._pair(targets, op.operands)
                self._pair_ends(targets, op.regions[0])
        elif op.name == "scf.while":
            before, after = op.regions
            self._pair(self.args(before), op.operands)
            self._pair_ends(self.args(before), after)
            self._pair_ends(self.args(after), before)
            self._pair_ends(op.results, before)
        elif op.name == "scf.if":
            for region in op.regions:
                self._pair_ends(op.results, region)
        elif op.name == "tt.call":
            self._pair(self.args(self.functions[op.symbol]), op.operands)
            self._pair_ends(op.results, self.functions[op.symbol])
        elif op.name in _PURE or op.name.startswith(("arith.", "math.")):
            if op.name != "arith.cmpi":
                for result in op.results:
                    self.sources[result].update(op.operands)
        elif op.name not in _ENDS:
            self.read.update(op.operands)
            if op.name not in _READS:
                self.written.update(op.operands)

    def origins(self, values: Iterable[int]) -> set[int]:
        """`values`, and every value that they are derived from, directly or not."""
        found, pending = set(values), list(values)
        while pending:
            fresh = self.sources[pending.pop()] - found
            found |= fresh
            pending += fresh
        return found


def read_values(operations: Sequence[Operation]) -> set[int]:
    """The values that an address which is read may come from."""
    flow = _Flow(operations)
    return flow.origins(flow.read)


def written_params(operations: Sequence[Operation], entry: str) -> tuple[tuple[int, ...], set[int]]:
    """The entry function's parameters, and the values that a written address may come from."""
    flow = _Flow(operations)
    return flow.args(flow.functions[entry]), flow.origins(flow.written)
