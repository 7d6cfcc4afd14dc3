"""Every event of a trace becomes a step, or is refused."""

import dataclasses

import pytest
import torch
from support import refused_at

from kernship.assembly.analysis import analyse
from kernship.assembly.function import assemble, op_options
from kernship.onnx.torchlib import OnnxOperators
from kernship.testing.conformance.kernels import add_one
from kernship.tracing.declared import DeclaredSizes


def feeds_a_kernel(x):
    return add_one(x.sin())  # refused


def is_returned(x):
    return add_one(x).sin()  # refused


@pytest.mark.parametrize("function", [feeds_a_kernel, is_returned])
def test_an_operator_that_nothing_lowers_is_not_dropped(function):
    options = op_options(DeclaredSizes(None), "sm_90")
    options = dataclasses.replace(options, operators=OnnxOperators())
    with (
        analyse(function, (torch.ones(4),), options) as analysis,
        refused_at(function, r"aten\.sin\.default cannot be turned into steps"),
    ):
        assemble(analysis, "op")
