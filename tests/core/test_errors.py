"""A caller can tell errors apart by class, and catch them as Python's own where that is usual."""

import contextlib
import copy
import errno
import pickle
import re

import pytest
import torch
import triton
import triton.language as tl
from snippets import PAGES
from support import ROWS

import kernship as ks
from kernship import errors, kernels
from kernship.testing.conformance.kernels import add_one

X = torch.ones(4)
EMPTY = "__global__ void k(int n) {}"


@triton.jit
def broken_kernel(x):
    tl.store(x, tl.arange(0, 3))


def fails(x):
    raise KeyError("the user's own")


def a_file(folder, data=b"not an op"):
    (folder / "file").write_bytes(data)
    return folder / "file"


def op():
    return ks.capture(add_one, (X,), ROWS)


CASES = {
    "a value is read": (errors.UnsupportedError, lambda _: ks.capture(lambda x: x[0].item(), (X,))),
    "an unknown arch": (errors.ArgumentError, lambda _: ks.capture(add_one, (X,), archs="sm_1")),
    "an unknown back end": (errors.ArgumentError, lambda _: ks.compile(add_one, (X,), "m", ["x"])),
    "a kernel's argument": (errors.ArgumentError, lambda _: kernels.softmax(X.long())),
    "not a function": (errors.ArgumentTypeError, lambda _: ks.capture(3, (X,))),
    "too many arguments": (errors.ArgumentTypeError, lambda _: op()(X, X)),
    "not a tensor": (errors.ArgumentTypeError, lambda _: op()([1.0])),
    "a launch's argument": (errors.ArgumentTypeError, lambda _: ks.cuda(EMPTY, "k")[1, 1](X)),
    "a size out of range": (errors.GuardError, lambda _: op()(torch.ones(65))),
    "another dtype": (errors.GuardError, lambda _: ks.compile(add_one, (X,))(X.half())),
    "an assumption": (errors.GuardError, lambda _: ks.cuda(EMPTY, "k")[1, 1](3, assume=False)),
    "the user's code": (errors.UserCodeError, lambda _: ks.capture(fails, (X,))),
    "CUDA C++": (errors.CompileError, lambda _: ks.cuda("__global__ void k() {", "k")[1, 1]()),
    "Triton": (errors.CompileError, lambda _: ks.capture(lambda x: broken_kernel[1,](x) and x, X)),
    "no timing": (errors.UnavailableError, lambda _: ks.do_bench(int)),
    "a launch that fails": (errors.ExecutionError, lambda _: ks.cuda(EMPTY, "k")[1, 1](3)),
    "a folder as an op": (errors.FileError, ks.Op.load),
    "a file as a folder": (errors.FileError, lambda at: op().save(a_file(at) / "op.ksop")),
    "no op": (errors.MissingFileError, lambda at: ks.Op.load(at / "absent.ksop")),
    "no export": (errors.MissingFileError, lambda at: ks.load(at / "absent")),
    "no manifest": (errors.MissingFileError, ks.load),
    "no source": (errors.MissingFileError, lambda at: ks.cuda(at / "absent.cu", "k")),
    "a damaged op": (errors.FormatError, lambda at: ks.Op.load(a_file(at))),
    "a damaged export": (errors.FormatError, lambda at: ks.load(a_file(at))),
}


@pytest.mark.parametrize("case", CASES)
def test_the_class_says_what_went_wrong(emulated, tmp_path, case):
    kind, provoke = CASES[case]
    with pytest.raises(ks.Error) as raised:
        provoke(tmp_path)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(raised.value), type(copy), str(copy)) == (kind, kind, str(raised.value))


def test_the_classes_are_those_of_the_manual():
    rows = re.findall(r"^\| \*\*(\w+)\*\* \| (.*?) ?\|", PAGES["docs/errors.md"].read_text(), re.M)
    documented = {name: {"Error", *re.findall(r"\w+", bases)} for name, bases in rows}
    classes = [c for c in vars(errors).values() if isinstance(c, type) and issubclass(c, ks.Error)]
    assert documented == {
        c.__name__: {base.__name__ for base in c.__mro__[1:-3]}
        for c in classes
        if c is not ks.Error
    }


def test_a_file_error_has_its_errno_and_a_plain_text(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        ks.Op.load(tmp_path / "absent")
    assert pickle.loads(pickle.dumps(raised.value)).errno == errno.ENOENT
    assert str(raised.value) == f"cannot read {tmp_path / 'absent'}: No such file or directory"


TRACERS = [ks.capture, ks.compile, lambda f, inputs: ks.jit(f, strict=True)(*inputs)]


@pytest.mark.parametrize("trace", TRACERS)
@pytest.mark.parametrize("caught", [(ValueError, TypeError, OSError, RuntimeError), Exception])
@pytest.mark.parametrize(
    ("attempt", "kind"), [("item", errors.UnsupportedError), ("op", errors.ArgumentError)]
)
def test_catching_errors_in_traced_code_hides_no_refusal(emulated, trace, caught, attempt, kind):
    """Both attempts work on real tensors, so the fallback would be a wrong result."""
    inner = op() if attempt == "op" else lambda x: x + x[0].item()

    def wrapper(x):
        try:
            return inner(x)
        except caught:
            return x.clone()

    assert wrapper(X).tolist() == [2] * 4
    with pytest.raises(kind, match=r"test_errors\.py:\d+: "):
        trace(wrapper, (X,))


@pytest.mark.parametrize("trace", TRACERS)
def test_a_suppressed_refusal_names_both_lines(emulated, trace):
    def read(x):
        return x[0].item()

    def wrapper(x):
        with contextlib.suppress(ks.Error):
            x = x + read(x)
        return add_one(x)

    assert wrapper(X).tolist() == [3] * 4
    outer, inner = wrapper.__code__.co_firstlineno + 2, read.__code__.co_firstlineno + 1
    with pytest.raises(ks.Error, match=rf"py:{inner}: .*value.*py:{outer} caught this error"):
        trace(wrapper, (X,))


@pytest.mark.parametrize("trace", TRACERS)
def test_traced_code_sees_a_refusal_as_eager_code_does(emulated, trace):
    kernel = ks.cuda("__global__ void k(float* x) {}", "k")

    def wrapper(x):
        try:
            kernel[1, 1](x[::2])
        except ValueError as error:
            again = type(error)(f"layer 3: {error}")
            again.add_note("a note")
            raise again from error

    for call in (lambda: wrapper(X), lambda: trace(wrapper, (X,))):
        with pytest.raises(errors.ArgumentError, match=r"^layer 3: .*not contiguous") as raised:
            call()
        assert raised.value.__notes__ == ["a note"]


def test_a_refusal_turned_into_another_exception_does_not_rule_sizes_out(emulated):
    def wrapper(x):
        try:
            return add_one(x) if len(x) > 1 else x + x[0].item()
        except Exception as error:
            raise RuntimeError("layer 3") from error

    with pytest.raises(errors.UnsupportedError, match=r"value.*caught this error"):
        ks.capture(wrapper, (X,), ROWS)


def test_traced_code_may_catch_its_own_errors_and_missing_files(emulated, tmp_path):
    def wrapper(x):
        with contextlib.suppress(KeyError):
            fails(x)
        with contextlib.suppress(FileNotFoundError):
            ks.Op.load(tmp_path / "absent")
        return add_one(x)

    assert ks.jit(wrapper)(X).tolist() == [2] * 4


@pytest.mark.parametrize(
    "step",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.clone().share_memory_(),
        lambda x: x.clone().apply_(abs),
        lambda x: x.to_sparse().to_dense(),
        lambda x: torch.histogram(x, 4)[0],
        lambda x: torch.nested.nested_tensor([x])[0],
    ],
)
def test_what_only_fake_tensors_cannot_do_does_not_lead_into_a_handler(emulated, step):
    def function(x):
        try:
            return step(x) * 5
        except Exception:
            return x + 0

    with pytest.raises(ks.Error, match="The code around"):
        ks.jit(function, strict=True)(torch.ones(4))
