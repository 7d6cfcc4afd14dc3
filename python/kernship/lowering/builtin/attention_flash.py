"""The primitive that launches our flash attention."""

from typing import Any

import torch
from torch import Tensor

from ..primitives import ONE_PATH, launch, primitive, settled, typical
from . import attention_hopper, attention_tiles
from .attention_kernels import kernship_attention, kernship_attention_merge
from .attention_mask_kernels import CHECKS, kernship_attention_check, kernship_attention_mask
from .attention_tiles import AttentionForm, AttentionTiles
from .common import blocks, fixed, known, power_of_two

_FEW_ROWS = 32  # up to this many queries times grouped heads count as decoding
_WHOLE_HEAD_BYTES = 512  # a larger head is read in chunks
_MAX_SPLITS = 32
# With fewer rows or keys, checking the keys costs more than skipping hidden ones would save.
_SKIP_ROWS, _SKIP_KEYS = 2048, 768
# A second launch costs more than it saves: to merge splits of up to this many keys, and to prepare
# a mask for up to this many scores.
_UNSPLIT_KEYS, _UNPREPARED_SCORES = 512, 2**22
_FLOAT32_PRODUCTS = "bf16x6"  # six products of bfloat16 parts are as accurate as one of float32


@primitive
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    heads_first: bool,
    dropped: Tensor | None,
) -> Tensor:
    """Attention, as [batch, queries, heads, value size], or with heads before queries.

    `q`, `k` and `v` are [batch, heads, tokens, size], and the heads of `k` and `v` divide those of
    `q`. `mask` is [batch, heads, queries, keys], boolean or additive. Any dimension of `mask`, and
    the batch of `k` and `v`, may instead be the constant 1. `scale` is positive, or None for
    PyTorch's default. If `dropped` holds true, the mask is the causal one and acts like `causal`.
    """
    call = _AttentionCall(q, k, v, mask, causal, scale, dropped)
    major, minor = torch.cuda.get_device_capability()
    arch, few = 10 * major + minor, bool(call.rows <= _FEW_ROWS)
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    scores = typical(call.pairs * call.rows * call.keys)
    prepared = not few and scores > _UNPREPARED_SCORES
    if mask is not None and prepared and _is_worth_copying(mask, q.shape[1]):
        long = typical(call.rows) >= _SKIP_ROWS and typical(call.keys) >= _SKIP_KEYS
        call.copy_mask(skip=long and not call.chunked and not call.additive)
    width, masks = max(call.block_d, call.block_v), (mask is not None, call.mask_tile_itemsize())
    programs = typical(call.pairs) * blocks(typical(call.rows), 64)
    brief = programs <= multiprocessors and typical(call.keys) <= _UNSPLIT_KEYS
    form = AttentionForm(few, brief, width, call.chunked, q.itemsize, causal, *masks)
    tiles = attention_tiles.choose(form, arch)
    middle = (call.heads, call.queries) if heads_first else (call.queries, call.heads)
    out = q.new_empty(call.batch, *middle, v.shape[3])
    call.run(out, heads_first, tiles, multiprocessors, hopper=arch == 90 and not few)
    return out


def _strides(x: Tensor) -> list[Any]:
    """The strides, with 0 for each dimension that is always of size 1 and so may be broadcast."""
    pairs = zip(x.shape, x.stride(), strict=True)
    return [0 if known(size == 1) else stride for size, stride in pairs]


def _stride_arguments(x: Tensor) -> tuple[Any, ...]:
    """The strides for a kernel. Those of its inner loop are compiled in if they are constant."""
    strides = _strides(x)
    return (*strides[:2], *fixed(strides[2:]))


def _is_worth_copying(mask: Tensor, heads: Any) -> bool:
    """The kernel reads booleans slowly, and also rows that are not aligned."""
    _, head, *_ = strides = _strides(mask)
    if not known(head == 0):
        return False
    ready = known(strides[3] == 1) and all(known(stride % 16 == 0) for stride in strides[:3])
    return mask.dtype == torch.bool or (typical(heads) > 1 and not ready)


class _AttentionCall:
    """The launches of one attention, in their order: `copy_mask` if wanted, and then `run`."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
        dropped: Tensor | None,
    ) -> None:
        self.q, self.k, self.v, self.mask = q, k, v, mask
        self.causal, self.dropped = causal, dropped
        self.batch, self.heads, self.queries, size = q.shape
        _, self.kv_heads, self.keys, value_size = v.shape
        self.size, self.value_size = settled(size), settled(value_size)
        ungrouped = known(self.heads == self.kv_heads)
        self.group = 1 if ungrouped else settled(self.heads // torch.sym_max(self.kv_heads, 1))
        self.rows, self.pairs = self.queries * self.group, self.batch * self.kv_heads
        sizes, whole = (self.size, self.value_size), _WHOLE_HEAD_BYTES // q.itemsize
        self.chunked = not all(isinstance(n, int) and n <= whole for n in sizes)
        self.block_d, self.block_v = (
            (64, 128) if self.chunked else (power_of_two(n, 16, whole) for n in sizes)
        )
        if scale is None and isinstance(self.size, int):
            scale = max(self.size, 1) ** -0.5
        self.scale = scale
        self.additive = mask is not None and mask.is_floating_point()
        self.mask_width = self.keys
        self.spans: Tensor | None = None
        self.ordinary: Tensor | None = None

    def mask_tile_itemsize(self) -> int:
        """The bytes of mask that the kernel reads per score; 0 if one row serves a whole tile."""
        if self.mask is None or all(known(stride == 0) for stride in _strides(self.mask)[1:3]):
            return 0
        return self.mask.itemsize

    def copy_mask(self, skip: bool) -> None:
        """Replace a mask that all heads share with floats in aligned rows.

        With `skip`, also find out what the kernel needs to pass over tiles that are hidden.
        """
        assert self.mask is not None
        mask, strides = self.mask, _strides(self.mask)
        batch, queries = (1 if known(strides[d] == 0) else mask.shape[d] for d in (0, 2))
        self.mask_width = blocks(self.keys, 16) * 16
        dtype = mask.dtype if self.additive else self.q.dtype
        # `new_empty` would put a maximum in the strides, which hides that they are aligned.
        dense = (queries * self.mask_width, 0, self.mask_width, 1)
        self.mask = mask.new_empty_strided((batch, 1, queries, self.mask_width), dense, dtype=dtype)
        if skip and not known(queries == 1):
            self.spans = mask.new_empty(batch, queries, 2, dtype=torch.int64)
            self.ordinary = mask.new_empty(self.pairs, CHECKS.value, dtype=torch.int32)
            launch(
                kernship_attention_check,
                (self.pairs, CHECKS.value),
                *(self.k, self.v, self.ordinary),
                *(*_stride_arguments(self.k), *_stride_arguments(self.v)),
                *(self.keys, self.kv_heads, *fixed((self.size, self.value_size))),
                BLOCK_D=self.block_d,
                BLOCK_V=self.block_v,
            )
        launch(
            kernship_attention_mask,
            (blocks(batch * queries, 4),),
            *(mask, self.mask, self.spans, strides[0], strides[2], *fixed(strides[3:])),
            *(batch * queries, queries, self.keys, self.mask_width),
            BLOCK_M=4,
            BLOCK_N=512,
        )

    def _splits(self, tiles: AttentionTiles, programs: Any, most_programs: int) -> Any:
        """Into how many parts to split the keys. It is computed for each call, with no guard."""
        if self.chunked:
            return 1
        long = torch.sym_min(self.keys // (_UNSPLIT_KEYS + 1), 1)
        most = torch.sym_min(self.keys // tiles.split_keys, long * _MAX_SPLITS)
        return torch.sym_max(torch.sym_min(most_programs // torch.sym_max(programs, 1), most), 1)

    def _alignment(self) -> int:
        """A divisor of the outer strides, where Triton would not find it by itself; otherwise 1."""
        vector = 16 // self.q.itemsize
        if self.chunked or any(n % vector for n in (self.size, self.value_size)):
            return 1
        if all(n % 16 == 0 for n in (self.size, self.value_size)):
            return 1
        strides = (stride for x in (self.q, self.k, self.v) for stride in _strides(x)[:3])
        return vector if sum(stride % vector for stride in strides) == 0 else 1

    def run(
        self,
        out: Tensor,
        heads_first: bool,
        tiles: AttentionTiles,
        multiprocessors: int,
        hopper: bool,
    ) -> None:
        q, k, v, mask = self.q, self.k, self.v, self.mask
        row_tiles, most_programs = blocks(self.rows, tiles.rows), multiprocessors * tiles.occupancy
        splits = self._splits(tiles, row_tiles * self.pairs, most_programs)
        partial_sums = partial_softmax = None
        if not known(splits == 1):
            # Splits never make more than `most_programs` programs.
            slots = most_programs * tiles.rows
            partial_sums = q.new_empty(slots, self.block_v, dtype=torch.float32)
            partial_softmax = q.new_empty(slots, 2, dtype=torch.float32)

        status, offered = None, 0
        if hopper and mask is None and attention_hopper.suits(q, k, v, self.size, self.value_size):
            assert self.scale is not None
            worth = attention_hopper.worth_offering(q, k, self.size, self.causal)
            offered = torch.sym_min(worth, 1 // splits)  # never with splits, which are merged later
            # Compiling that kernel takes seconds, which `ks.jit` can spend when a call needs it.
            if ONE_PATH.get() and typical(offered) == 0:
                offered = int(offered)
            if not known(offered == 0):
                status = attention_hopper.offer(
                    q, k, v, out, heads_first, self.size, self.causal, self.scale, offered
                )

        mask_strides = [0] * 4 if mask is None else _strides(mask)
        chunks = blocks(self.value_size, self.block_v) if self.chunked else 1
        launch(
            kernship_attention,
            (row_tiles * self.pairs, splits, chunks),
            *(q, k, v, mask, self.dropped, self.spans, self.ordinary, status),
            *(out, partial_sums, partial_softmax),
            *(stride for x in (q, k, v) for stride in _stride_arguments(x)),
            *(*mask_strides[:3], *fixed(mask_strides[3:]), 0 if mask is None else self.mask_width),
            *(self.queries, self.keys, self.kv_heads),
            *fixed((self.group, self.size, self.value_size)),
            *(row_tiles, self.pairs, splits, offered),
            SCALE=self.scale,
            CAUSAL=self.causal,
            ADDITIVE=self.additive,
            ONE_MASK_ROW=self.mask_tile_itemsize() == 0,
            HEADS_FIRST=heads_first,
            CHUNKED=self.chunked,
            ONE_LOOP=tiles.one_loop,
            ALIGN=self._alignment(),
            BLOCK_M=tiles.rows,
            BLOCK_N=tiles.keys,
            BLOCK_D=self.block_d,
            BLOCK_V=self.block_v,
            STAGES=None if self.chunked else tiles.stages,
            PRECISION=_FLOAT32_PRODUCTS if q.dtype == torch.float32 else None,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=tiles.registers,
        )
        if partial_sums is not None:
            launch(
                kernship_attention_merge,
                (self.pairs * self.rows * torch.sym_min(splits - 1, 1),),
                *(out, partial_sums, partial_softmax, splits, self.value_size),
                SCALE=self.scale,
                ADDITIVE=self.additive,
                BLOCK_S=_MAX_SPLITS,
                BLOCK_V=self.block_v,
            )
