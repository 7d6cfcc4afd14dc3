"""A model with many states gives a graph, and takes work, that grow only as the model does."""

import pytest
import torch
from support import agree, compile_onnx

from kernship.onnx.nodes import NodeOp
from kernship.serving import bundle
from kernship.testing.conformance.kernels import affine_into

pytestmark = pytest.mark.usefixtures("emulated")

COUNT = 24


def test_each_state_is_matched_with_its_input_at_the_first_try(monkeypatch):
    def model(states):
        return [affine_into(state, state, 2, i).clone() for i, state in enumerate(states)]

    tries, can_update = [], NodeOp._can_update
    monkeypatch.setattr(NodeOp, "_can_update", lambda *a: tries.append(a) or can_update(*a))
    states = [torch.randn(4) for _ in range(COUNT)]
    agree(compile_onnx(model, (states,)), model, states)
    assert len(tries) == COUNT


def test_the_final_copies_of_states_add_few_edges():
    weight = torch.randn(4, 4)

    def model(states):
        products = [state @ weight for state in states]
        for state, product in zip(states, reversed(products), strict=True):
            state.copy_(product)
        return products[0] + 1

    states = [torch.randn(4, 4) for _ in range(COUNT)]
    compiled = compile_onnx(model, (states,))
    agree(compiled, model, states)
    nodes = [*bundle.nodes(bundle.read(compiled.onnx_path)[0].graph)]
    assert sum(node.name.startswith("commit") for node in nodes) >= COUNT
    assert sum(len(node.input) for node in nodes) < 10 * COUNT
