"""Ways in which kernel libraries launch Triton kernels."""

import dataclasses
import json

import pytest
import torch
import triton
import triton.language as tl
from support import ROWS, agree, compile_onnx, dim, export, refused_at

import kernship as ks
from kernship.frontends.triton import binaries, tuning
from kernship.support import cache
from kernship.testing.conformance.kernels import add_one, affine, affine_into, affine_kernel


@torch.compiler.disable
def undisturbed(x):
    return add_one(x)


@torch.library.triton_op("patterns::scale", mutates_args=())
def scale_op(x: torch.Tensor, factor: float) -> torch.Tensor:
    y = torch.empty_like(x)
    torch.library.wrap_triton(affine_kernel)[(triton.cdiv(len(x), 64),)](
        x, y, len(x), factor, 0, 64
    )
    return y


@torch.library.custom_op("patterns::increment", mutates_args=("x",))
def increment_op(x: torch.Tensor) -> None:
    affine_into(x, x, 1, 1)


def test_wrapped_launches(device, kind):
    def wrapper(x):
        y = scale_op(undisturbed(x), 3.0)
        increment_op(y)
        return y

    run = export(kind, wrapper, torch.randn(4), dynamic_shapes=ROWS)
    agree(run, lambda x: (x + 1) * 3 + 1, torch.randn(9), device=device)


@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def tuple_kernel(
    tensors, sizes, absent, n, TYPE: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if EVEN:  # noqa: SIM108
        value = tl.load(tensors[0] + index) + 100
    else:
        value = tl.load(tensors[0] + index, index < n)
    if absent is not None:
        value += tl.load(absent)
    tl.store(tensors[1] + index, value.to(TYPE) * sizes[0] + sizes[1][0], index < n)


def test_heuristics_tuples_none_and_dtypes(device, kind):
    def wrapper(x):
        y, n = torch.empty_like(x), len(x)
        tuple_kernel[(triton.cdiv(n, 8),)]((x, y), (n, (1,)), None, n, TYPE=tl.int32, BLOCK=8)
        return y

    run = export(kind, wrapper, torch.randn(8), dynamic_shapes=ROWS)
    for n in (1, 8, 9, 32):
        agree(run, wrapper, torch.randn(n) * 5, device=device)


def test_a_kernel_launched_directly_after_a_warm_up(device, kind):
    def wrapper(x):
        y = torch.empty_like(x)
        compiled = affine_kernel.warmup(x, torch.float32, len(x), 2.0, 1.0, BLOCK=16, grid=(1,))
        compiled._init_handles()
        assert 0 < compiled.n_regs < 256 and compiled.metadata.num_warps == 4
        compiled[(triton.cdiv(len(x), 16), 1, 1)](x, y, len(x), 2.0, 1.0, 16)
        return y

    run = export(kind, wrapper, torch.randn(16), dynamic_shapes=ROWS)
    agree(run, lambda x: 2 * x + 1, torch.randn(35), device=device)


def test_a_compiled_kernel_from_a_cache(device, kind):
    types = {"x": "*fp32", "y": "*fp32", "count": "i32", "scale": "fp32", "shift": "fp32"}
    source = triton.compiler.ASTSource(affine_kernel, types | {"BLOCK": "constexpr"}, {"BLOCK": 32})
    compiled = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))

    def wrapper(x):
        compiled[(triton.cdiv(len(x), 32), 1, 1)](x, x, len(x), 2.0, 1.0, 32)
        return x

    run = export(kind, wrapper, torch.randn(16), dynamic_shapes=ROWS)
    agree(run, lambda x: x.mul_(2).add_(1), torch.randn(35), device=device)


@dataclasses.dataclass(frozen=True)
class Rows:
    count: int


class Memo:
    def __init__(self):
        self.seen = {"before": 1}

    def run(self, x):
        self.seen["last"] = x
        BY_SIZE[len(x), "rows"] = BY_SIZE[Rows(len(x))] = 2
        return affine(x, BY_SIZE[len(x), "rows"], 0)


BY_SIZE = {}


def test_a_trace_leaves_no_sizes_or_fakes_in_the_users_dicts(device):
    memo = Memo()
    BY_SIZE.clear()
    op = ks.capture(memo.run, (torch.ones(3),), dynamic_shapes=({0: dim("rows", 4)},))
    assert op(torch.ones(2, device=device)).tolist() == [2, 2]
    assert memo.seen == {"before": 1}
    assert {type(k.count if isinstance(k, Rows) else k[0]) for k in BY_SIZE} <= {int}


def by_alignment(x):
    y = torch.empty_like(x)
    return affine_into(x, y, 2 if x.data_ptr() % 16 == 0 and y.data_ptr() & 15 == 0 else 3, 0)


def test_an_op_has_a_variant_for_each_alignment(device):
    op, base = ks.capture(by_alignment, (torch.ones(8),)), torch.ones(16, device=device)
    assert [op(base[start : start + 8])[0].item() for start in (0, 1, 4)] == [2, 3, 2]


def test_a_model_aligns_what_the_code_tested(device):
    def model(x):
        return by_alignment(x), by_alignment(x[1:])

    compiled, base = compile_onnx(model, (torch.ones(8),)), torch.ones(16, device=device)
    assert [y[0].item() for y in compiled(base[1:9])] == [2, 3]


def table_of_pointers(x):
    return torch.tensor([x.data_ptr(), x[2:].data_ptr()], device=x.device)  # refused


def pointer_as_scalar(x):
    return affine(x, 1, x.data_ptr())  # refused


def grid_from_item(x):
    affine_kernel[(int(x[0].item()),)](x, x, 4, 1, 1, 4)  # refused


def grid_from_tensor(x):
    affine_kernel[(x[0],)](x, x, 4, 1, 1, 4)  # refused


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        (table_of_pointers, "address as a number"),
        (grid_from_item, "value into Python"),
        (grid_from_tensor, "grid depends on the values"),
    ],
)
def test_nothing_is_frozen(emulated, kind, wrapper, cause):
    with refused_at(wrapper, cause):
        export(kind, wrapper, torch.ones(4))


def test_an_address_is_no_scalar(emulated):
    with pytest.raises(ks.Error, match=r"kernels\.py:\d+: shift has type DataPointer"):
        ks.capture(pointer_as_scalar, (torch.ones(4),))


@triton.jit
def unpack_kernel(packed, scales, y, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    nibble = (tl.load(packed + index // 2, index < n) >> (index % 2 * 4).to(tl.uint8)) & 15
    scale = tl.load(scales + index // 16, index < n).to(tl.float32)
    tl.store(y + index, (nibble.to(tl.float32) - 8) * scale, index < n)


def test_packed_int4_with_fp8_scales(device, kind):
    def wrapper(packed, scales):
        y = packed.new_empty(packed.numel() * 8, dtype=torch.float32)
        unpack_kernel[(triton.cdiv(y.numel(), 64),)](
            packed.view(torch.uint8), scales, y, y.numel(), 64
        )
        return y

    def inputs(rows):
        return torch.randint(2**31, (rows, 2), dtype=torch.int32), torch.randn(rows).to(
            torch.float8_e4m3fn
        )

    run = export(kind, wrapper, *inputs(4), dynamic_shapes=ROWS * 2)
    agree(run, wrapper, *inputs(7), device=device, tolerance=0)


@triton.jit
def dependent_kernel(x, y, n):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.extra.cuda.gdc_wait()
    tl.store(y + index, tl.load(x + index, index < n) + tl.num_programs(0), index < n)
    tl.extra.cuda.gdc_launch_dependents()


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"launch_pdl": True}, "pdl"),
        ({"launch_cooperative_grid": True}, "cooperative"),
        ({"num_ctas": 2}, "cluster [2, 1, 1]"),
    ],
)
def test_launch_attributes(device, kind, options, shown):
    def wrapper(x):
        for _ in range(2):
            y = torch.empty_like(x)
            dependent_kernel[(triton.cdiv(len(x), 256),)](x, y, len(x), **options)
            x = y
        return x

    run = export(kind, wrapper, torch.randn(8), dynamic_shapes=({0: dim("n", 4096)},))
    assert kind == "model" or shown in run.describe()
    agree(run, wrapper, torch.randn(700), device=device, tolerance=0)


@triton.jit
def append_kernel(cache, new, position, room, WIDTH: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, WIDTH)
    where = tl.load(position) + row
    tl.store(cache + where * WIDTH + column, tl.load(new + row * WIDTH + column), where < room)


class Cached(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(16, 4))

    def forward(self, x, position):
        append_kernel[(len(x),)](self.cache, x.exp(), position, 16, 4)
        return x @ self.cache.T


def test_appending_to_a_cache_copies_nothing(device):
    model, position = Cached().to(device), torch.zeros(1, dtype=torch.int64, device=device)
    compiled = export("model", model, torch.randn(3, 4), position, dynamic_shapes=(*ROWS, None))
    assert not compiled.notes
    for rows in (3, 1, 1, 5):
        x = torch.randn(rows, 4, device=device)
        torch.testing.assert_close(compiled(x, position), model(x, position))
        position += rows
    torch.testing.assert_close(compiled.state["cache"], model.cache)


def test_an_unknown_calling_convention_is_refused(emulated, monkeypatch):
    known = binaries.parameters
    monkeypatch.setattr(binaries, "parameters", lambda *args: known(*args)[:-1])
    with pytest.raises(ks.Error, match="passes parameters in a way that kernship does not know"):
        ks.capture(add_one, (torch.randn(4),))


def zero_total(args):
    args["total"].zero_()


def no_wider_than_needed(configs, args, **_):
    return [c for c in configs if c.kwargs["BLOCK"] < 2 * args["n"]] or configs[:1]


def tuned_sum(pruner=None, pre_hook=None):
    configs = [triton.Config({"BLOCK": block}, pre_hook=pre_hook) for block in (32, 256, 2048)]
    pruning = pruner and {"early_config_prune": pruner}

    @triton.autotune(configs, key=["n"], prune_configs_by=pruning, reset_to_zero=["total"])
    @triton.jit
    def kernel(x, total, n, BLOCK: tl.constexpr):
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(total, tl.sum(tl.load(x + index, index < n, 0.0)))
        tl.store(total + 1, BLOCK)

    def wrapper(x):
        total = (torch.empty if pre_hook else torch.zeros)(2, device=x.device)
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total, len(x))
        return total

    return wrapper


LONG = ({0: dim("n", 100_000)},)


def test_a_pruner_and_a_pre_hook_run_at_every_size(device, kind):
    run = export(
        kind, tuned_sum(no_wider_than_needed, zero_total), torch.ones(100), dynamic_shapes=LONG
    )
    for n in (1, 100, 200, 3000, 100):
        total, block = run(torch.ones(n, device=device)).tolist()
        assert total == n
        assert block < 2 * n or block == 32


@pytest.mark.parametrize("pre_hook", [None, zero_total])
def test_stored_winners_serve_an_export_with_no_gpu(emulated, monkeypatch, capsys, pre_hook):
    asked = {}
    position = tuning.Winners.position

    def spy(winners, question, arch):
        asked[cache.TUNING.path(tuning._cache_key(question.identity, arch))] = question.key["n"]
        return position(winners, question, arch)

    monkeypatch.setattr(tuning.Winners, "position", spy)
    wrapper = tuned_sum(pre_hook=pre_hook)
    ks.capture(wrapper, (torch.ones(100),), LONG)
    assert "was not tuned" in capsys.readouterr().err
    assert sorted(asked.values()) == [1, 16, 100, 1024, 4096]
    for file, n in asked.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"position": (n > 16) + (n > 1024)}))
    op = ks.capture(wrapper, (torch.ones(7),), LONG)
    assert "was not tuned" not in capsys.readouterr().err
    blocks = {1: 32, 16: 32, 17: 256, 1024: 256, 1025: 2048}
    assert {n: op(torch.ones(n)).tolist() for n in blocks} == {n: [n, b] for n, b in blocks.items()}


@triton.jit
def number_blocks(out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, BLOCK, i < n)


def test_each_config_is_read_before_the_hooks_of_the_next_run(emulated, monkeypatch):
    monkeypatch.setattr(tuning.Winners, "position", lambda _, q, arch: int(q.key["n"] > 16))
    shared = {}

    def count_blocks(args):
        shared["blocks"] = triton.cdiv(args["n"], args["BLOCK"])
        return args["BLOCK"]

    configs = [triton.Config({"BLOCK": block}) for block in (4, 64)]
    kernel = triton.autotune(configs, ["n"])(
        triton.heuristics({"BLOCK": count_blocks})(number_blocks)
    )

    def wrapper(x):
        out = torch.zeros_like(x)
        kernel[lambda _: (shared["blocks"],)](out, len(x))
        return out

    op = ks.capture(wrapper, (torch.ones(100),), LONG)
    assert [op(torch.ones(n)).tolist() for n in (16, 100)] == [[4] * 16, [64] * 100]


def test_reading_a_kernels_metadata_does_not_call_its_grid_again(emulated):
    def wrapper(x):
        def grid(_):
            x.zero_()
            return (1,)

        assert number_blocks[grid](x, 4, BLOCK=4).metadata.num_warps == 4
        return x

    assert ks.capture(wrapper, (torch.ones(4),))(torch.ones(4)).tolist() == [4] * 4


@pytest.mark.gpu
def test_tuning_on_a_gpu_fills_the_cache(tmp_path, capsys):
    wrapper = tuned_sum()
    tuned = ks.capture(wrapper, (torch.ones(100),), LONG)
    assert len([*(tmp_path / "cache/tuning").iterdir()]) == len(tuning.BUCKETS)
    with ks.emulate(tuned.archs[0]):
        assert bytes(ks.capture(wrapper, (torch.ones(100),), LONG)) == bytes(tuned)
    assert "was not tuned" not in capsys.readouterr().err
