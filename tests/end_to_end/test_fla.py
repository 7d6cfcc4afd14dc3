import contextlib

import pytest
import torch
import torch.nn.functional as F
import triton
from packaging.version import Version
from support import agree, dim, export, node_ops, outcome

import kernship as ks

if Version(triton.__version__) >= Version("3.9"):
    pytest.skip("fla-core 0.5.2 does not import with this Triton", allow_module_level=True)

# The library asks about the GPU when it is imported.
with contextlib.nullcontext() if torch.cuda.is_available() else ks.target("sm_90"):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
    from fla.ops.utils.solve_tril import solve_tril

HEADS, SIZE = 2, 64
TOKENS = {0: dim("batch", 8), 1: dim("length", 8192)}
SHAPES = [TOKENS] * 5 + [{0: TOKENS[0]}]


def inputs(batch, length):
    q, k, v = (torch.randn(batch, length, HEADS, SIZE).bfloat16() for _ in range(3))
    gate, beta = (torch.randn(batch, length, HEADS) for _ in range(2))
    return (
        q,
        k,
        v,
        F.logsigmoid(gate),
        beta.sigmoid().bfloat16(),
        torch.randn(batch, HEADS, SIZE, SIZE),
    )


def with_state(rule):
    def wrapper(q, k, v, gate, beta, state):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return rule(q, k, v, g=gate, beta=beta, initial_state=state, **options)

    return wrapper


def test_recurrent_steps(device, kind):
    step = with_state(fused_recurrent_gated_delta_rule)
    run = export(kind, step, *inputs(2, 4), dynamic_shapes=SHAPES)
    ours = theirs = inputs(3, 1)[-1].to(device)
    for _ in range(128 if device == "cuda" else 2):
        token = [tensor.to(device) for tensor in inputs(3, 1)[:-1]]
        out, ours = run(*token, ours)
        expected, theirs = outcome(step, [*token, theirs], device)[:2]
        torch.testing.assert_close((out, ours), (expected, theirs), rtol=8e-3, atol=1e-4)


def test_chunks(device, kind):
    chunks = with_state(chunk_gated_delta_rule)
    run = export(kind, chunks, *inputs(2, 200), dynamic_shapes=SHAPES)
    assert kind == "op" or len(node_ops(run)) == 1
    for length in (1, 63, 64, 65, 1000, 8192) if device == "cuda" else (65,):
        agree(run, chunks, *inputs(1, length), device=device, tolerance=8e-3)


def test_chunks_under_jit(device):
    fast = ks.jit(chunk_gated_delta_rule)
    for length in (200, 65, 1000, 1) if device == "cuda" else (65,):
        example = [tensor.to(device) for tensor in inputs(1, length)]
        expected = outcome(with_state(chunk_gated_delta_rule), example, device)[:2]
        torch.testing.assert_close([*with_state(fast)(*example)], expected, rtol=8e-3, atol=8e-3)
    assert len(fast.ops) <= 2


def test_solve_tril_with_tma(device, kind):
    def lower(batch, length):
        below = torch.arange(64) < torch.arange(length)[:, None, None] % 64
        return torch.randn(batch, length, HEADS, 64) / 16 * below

    def solve(a):
        return solve_tril(a)

    run = export(kind, solve, lower(2, 128), dynamic_shapes=[TOKENS])
    assert "scratch=tmp" in (run if kind == "op" else node_ops(run)[0]).describe()
    for sizes in ((1, 65), *[(3, 1000)] * (device == "cuda")):
        agree(run, solve, lower(*sizes), device=device, tolerance=2e-3)
