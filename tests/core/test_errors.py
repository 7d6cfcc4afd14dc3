"""A caller can tell errors apart by class, and catch them as Python's own where that is usual."""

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
        if c is not ks.Error and c.__name__[0] != "_"
    }


def test_a_file_error_has_its_errno_and_a_plain_text(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        ks.Op.load(tmp_path / "absent")
    assert pickle.loads(pickle.dumps(raised.value)).errno == errno.ENOENT
    assert str(raised.value) == f"cannot read {tmp_path / 'absent'}: No such file or directory"


@pytest.mark.parametrize("trace", [ks.capture, ks.compile, lambda f, inputs: ks.jit(f)(*inputs)])
@pytest.mark.parametrize(
    ("attempt", "kind"), [("item", errors.UnsupportedError), ("op", errors.ArgumentError)]
)
def test_catching_pythons_errors_in_traced_code_hides_no_refusal(emulated, trace, attempt, kind):
    """Both attempts work on real tensors, so the fallback would be a wrong result."""
    inner = op() if attempt == "op" else lambda x: x + x[0].item()

    def wrapper(x):
        try:
            return inner(x)
        except (ValueError, TypeError, OSError, RuntimeError):
            return x.clone()

    assert wrapper(X).tolist() == [2] * 4
    with pytest.raises(kind, match=r"test_errors\.py:\d+: "):
        trace(wrapper, (X,))
