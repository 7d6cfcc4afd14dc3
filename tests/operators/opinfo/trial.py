"""Exports one case, runs it on each variant, and names the outcome."""

import contextlib
import functools
import os
import time
import traceback
import warnings
from unittest import mock

import torch

import kernship as ks
from kernship.errors import ExecutionError

from . import cases, eager, judging, rules
from .report import CRASHED, OUT_OF_SCOPE, REFUSED, RIGHT, SKIPPED, WRONG, Record
from .variants import Variants

_MOST_EMULATED = 200_000  # elements in one tensor


def _described(error):
    return f"{type(error).__name__}: {error}"


class NoReferenceError(Exception):
    """Eager PyTorch raised."""


def difference(case, tensors, got, expected, drew, device):
    """How the outcome `got` differs from eager's beyond rounding, or None."""
    got, expected = (rules.comparable(case, x, tensors, device) for x in (got, expected))
    if problem := judging.different_kinds(got, expected):
        return problem
    calls = eager.calls(case, tensors)
    if drew or rules.values_are_unspecified(case, calls, device):
        return None
    epsilon = judging.epsilon_of(x.dtype for x in expected if isinstance(x, torch.Tensor))
    epsilon = max(epsilon, rules.least_epsilon(case))

    def specified(outcome):
        return rules.specified_part(case, outcome, tensors, calls)

    @functools.cache
    def precise():
        outcomes = eager.precise(case, tensors, device, epsilon)
        return [specified(rules.comparable(case, x, tensors, device)) for x in outcomes]

    @functools.cache
    def on_cpu():
        if device != "cpu":
            with contextlib.suppress(RuntimeError):  # the CPU lacks some dtypes
                return specified(eager.outcome(case.function("cpu"), tensors, "cpu"))
        return None

    return judging.different_values(
        specified(got),
        specified(expected),
        precise,
        on_cpu,
        epsilon=epsilon,
        elementwise=case.is_elementwise,
        signed_zeros=rules.sign_of_zero_matters(case),
    )


class Trials(contextlib.ExitStack):
    """What a worker does. It calls `announce(record, doing, is_ours)` before each risky step."""

    def __init__(self, options, folder, announce):
        super().__init__()
        self._options, self._folder, self._announce = options, folder, announce
        self._device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
        torch.backends.cudnn.allow_tf32 = False  # its rounding would hide faults
        self._entries = {name: cases.Entry(op) for name, op in cases.operators(options.ops).items()}
        warnings.simplefilter("ignore")
        self.enter_context(torch.no_grad())
        if self._device == "cpu":
            self.enter_context(ks.emulate())

    def device_works(self):
        """False after a device-side assertion, which leaves CUDA unusable in this process."""
        try:
            if self._device == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True

    def samples(self):
        """For each operator, the dtype and index of each sample that the options select."""
        return {
            name: [(cases.name_of(dtype), index) for dtype, index in entry.selection(self._options)]
            for name, entry in self._entries.items()
        }

    def run(self, operator, dtype, index, target):
        """The record of one case."""
        seed, began = self._options.seed, time.monotonic()
        record = Record(operator, dtype, index, target, seed, False)
        self._step(record, "making the sample", False)
        try:
            case = self._entries[operator].case(getattr(torch, dtype), index, seed)
            record.outcome, record.detail = self._try(case, record)
        except Exception as error:
            record.outcome = CRASHED
            record.detail = f"{self._doing}: {_described(error)}\n{traceback.format_exc(-8)}"
        record.seconds = round(time.monotonic() - began, 2)
        return record

    def _step(self, record, doing, is_ours):
        self._doing = doing
        self._announce(record, doing, is_ours)

    def _try(self, case, record):
        if case is None:
            return SKIPPED, "the CPU cannot make samples of this dtype"
        if self._options.verbose:
            print(case, flush=True)
        if rules.is_sparse(case):
            return OUT_OF_SCOPE, "sparse"
        if case.name.startswith("jiterator_"):
            return OUT_OF_SCOPE, "CUDA source that PyTorch compiles, and no operator"
        if self._device == "cpu" and any(t.numel() > _MOST_EMULATED for t in case.tensors):
            return SKIPPED, "too large to emulate"
        self._step(record, "eager", False)
        excuse = rules.out_of_scope(case, eager.calls(case, case.tensors))
        record.dynamic = not excuse and case.chance("dynamic").random() < self._options.dynamic
        outcome, detail = self._compare(case, Variants(case, record.dynamic), record, bool(excuse))
        return (
            (OUT_OF_SCOPE, excuse)
            if excuse and outcome not in (WRONG, CRASHED)
            else (outcome, detail)
        )

    def _reference(self, case, tensors, is_example):
        try:
            if self._device != "cpu" and not is_example:
                # The CPU raises for a bad input where a GPU would assert, and cost us this process.
                try:
                    eager.outcome(case.function("cpu"), tensors, "cpu")
                except RuntimeError as error:
                    if not isinstance(error, NotImplementedError):
                        raise
            with rules.as_on_cuda(case, self._device):
                return eager.reference(case, tensors, self._device)
        except Exception as error:
            raise NoReferenceError(_described(error)) from error

    def _export(self, case, variants, target):
        inputs = tuple(eager.scratch_copies(variants.example, torch.device(self._device)))
        function, shapes = case.function("cuda"), variants.dynamic_shapes
        if target == "op":
            return ks.capture(function, inputs, shapes)
        return ks.compile(
            function, inputs, backends=["onnx"], dynamic_shapes=shapes, out_dir=self._folder
        )

    def _compare(self, case, variants, record, example_only):
        try:
            example = self._reference(case, variants.example, True)
        except NoReferenceError as error:
            return SKIPPED, f"eager raises {error}"
        self._step(record, "export", True)
        result = RIGHT, ""
        try:
            exported = self._export(case, variants, record.target)
        except ks.Error as error:
            result = REFUSED, str(error)
            if "failed its check" not in str(error):
                return result
            # That check must not hide a wrong answer from this one.
            with mock.patch.dict(os.environ, KERNSHIP_CHECK_EXPORT="0"):
                exported = self._export(case, variants, record.target)
        for name, tensors in [
            ("the example", variants.example),
            *([] if example_only else variants),
        ]:
            self._step(record, f"eager with {name}", False)
            is_example = tensors is variants.example
            try:
                expected, drew = example if is_example else self._reference(case, tensors, False)
            except NoReferenceError as error:
                if not self.device_works():
                    return result if record.compared else (SKIPPED, f"eager raises {error}")
                if self._device == "cpu":  # on a GPU, a rightful assertion would end the process
                    self._step(record, f"{name}, which eager rejects", True)
                    with contextlib.suppress(ks.Error):
                        eager.outcome(exported, tensors, self._device)
                continue
            self._step(record, name, True)
            try:
                got = eager.outcome(exported, tensors, self._device)
            except ks.Error as error:
                # A node's own refusal comes through ONNX Runtime, and names the sizes.
                if isinstance(error, ExecutionError) and "(with size = " not in str(error):
                    raise
                result = REFUSED, f"when run: {error}"
                continue
            self._step(record, f"judging {name}", False)
            record.compared += 1
            if problem := difference(case, tensors, got, expected, drew, self._device):
                return WRONG, f"{name}: {problem}"
        return result
