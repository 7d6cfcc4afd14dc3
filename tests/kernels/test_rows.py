"""What the kernels built on row.cuh share: plans, checks, and export."""

import importlib
import inspect
import itertools
import random

import pytest
import torch
from support import compile_onnx, dim, node_ops

import kernship as ks
from kernship import kernels
from kernship.kernels._shared import row_cases, row_plans

NAMES = [
    *("rmsnorm", "fused_add_rmsnorm", "layernorm", "softmax", "silu_and_mul", "gelu_and_mul"),
    *("quantize_fp8", "cross_entropy", "argmax", "adaln", "rmsnorm_rope"),
]


def module_of(name):
    return importlib.import_module(getattr(kernels, name).__module__)


def results_of(function, data):
    names = inspect.signature(function).parameters
    result = function(**{name: data[name] for name in names if name in data})
    if isinstance(result, tuple):
        return {f"out{i}": item for i, item in enumerate(result)}
    return {"out": result}


@pytest.mark.parametrize("name", NAMES)
def test_the_check_accepts_pytorchs_result_and_not_one_wrong_element(name):
    module, config = module_of(name), {"rows": 12, "width": 384, "dtype": "float32"}
    data = module.prepare_data(**config)
    results = results_of(module.get_baselines(**config)["eager"], data)
    module.check_correctness(data | results, **config)
    for key, result in results.items():
        wrong = result.float().clone()
        at = wrong.abs().argmax()
        small = result.dtype == torch.float32
        wrong.view(-1)[at] *= 0.9999 if small else 0.8
        with pytest.raises(AssertionError):
            module.check_correctness(data | results | {key: wrong.to(result.dtype)}, **config)


def test_every_plan_can_be_launched():
    capacities, both = [2**n for n in range(17)], (True, False)
    for fields in itertools.product(row_plans.Work, (1, 2, 5), capacities, both, both, both):
        problem = row_plans.Problem(*fields)
        plan = row_plans.choose(problem)
        assert 1 <= plan.threads <= 1024
        assert 1 <= plan.blocks <= (row_plans.MAX_BLOCKS if problem.clusters else 1)
        assert plan.blocks * plan.threads <= 32 * 256, "a cluster's mail has 256 slots"
        assert plan.blocks == 1 or plan.threads > 32


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.weight = torch.nn.Linear(200, 400), torch.nn.Parameter(torch.rand(200))

    def forward(self, x):
        y, total = kernels.fused_add_rmsnorm(x, x.sin(), self.weight)
        y = kernels.softmax(kernels.silu_and_mul(self.up(y)) + total)
        return y, kernels.argmax(y)


def exported_layer(model, **options):
    shapes = ({0: dim("batch", 8), 1: dim("length", 4096)},)
    return compile_onnx(model, (torch.randn(2, 5, 200),), dynamic_shapes=shapes, **options)


def test_row_counts_add_no_paths_to_an_export():
    ops = node_ops(exported_layer(Layer(), archs=["sm_80"]))
    working = [[v for v in op.summary()["variants"] if not v["refusal"]] for op in ops]
    assert [len(variants) for variants in working] == [1] * len(ops) != []


@pytest.mark.gpu
def test_inside_a_model_in_onnx_runtime():
    model = Layer().cuda()
    run = exported_layer(model)
    for shape in ((1, 1), (3, 77), (8, 4096)):
        x = torch.randn(*shape, 200, device="cuda")
        y, best = run(x)
        with torch.no_grad():
            torch.testing.assert_close(y, model(x)[0], rtol=1e-4, atol=1e-6)
        assert torch.equal(best, y.argmax(-1))


@pytest.mark.gpu
@pytest.mark.parametrize("archs", [["sm_80"], ["sm_90"]])
def test_one_op_for_a_range_of_widths(archs):
    shapes = ({0: dim("rows", 4096), 1: dim("width", 70000, 5000)},)
    op, choose = (
        ks.capture(kernels.softmax, (torch.zeros(4, 5000),), shapes, archs),
        random.Random(0),
    )
    for _ in range(20):
        x = torch.randn(choose.choice((1, 7, 300)), choose.randint(5000, 70000), device="cuda")
        row_cases.assert_rounded(op(x), x.double().softmax(-1), 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "more"),
    [("rmsnorm", {}), ("argmax", {}), ("silu_and_mul", {}), ("quantize_fp8", {"block": 128})],
)
def test_every_width_and_alignment_around_the_edges(name, more):
    module = module_of(name)
    for width in (*range(17, 65), *range(1010, 1040)):
        config = {"rows": 19, "width": width, "dtype": "float16", "view": width % 3 == 0, **more}
        data = module.prepare_data(**config)
        module.check_correctness(data | results_of(module.get_kernel(), data), **config)


@pytest.mark.gpu
def test_beyond_two_billion_elements():
    x = torch.randn(2**19 + 3, 4096, device="cuda", dtype=torch.bfloat16)
    row_cases.assert_rounded(kernels.softmax(x)[-5:], x[-5:].double().softmax(-1), 0)
    assert torch.equal(kernels.argmax(x)[-5:], x[-5:].argmax(-1))
