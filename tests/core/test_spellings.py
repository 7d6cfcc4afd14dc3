"""The ordinary ways to write an argument all work, and an ordinary mistake is a `ks.Error`."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from support import agree, export

import kernship as ks
from kernship import kernels
from kernship.frontends.triton.tuning import stored_position
from kernship.support import cache
from kernship.support.archs import arch_names
from kernship.testing.conformance.kernels import add_one

X = torch.ones(4)
EMPTY = "template <int N> __global__ void k(float* x, int n, bool b) {}"


def scaled(x, scale, times, negate):
    return x * (-scale if negate else scale) * times


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    yield tmp_path
    assert not [*(tmp_path / "here").iterdir()]


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("sm_90", ["9.0", 9.0, 90, "90", (9, 0), [9, 0], [(9, 0)], "SM_90", "sm90", " sm_90 "]),
        ("sm_90", ["compute_90", "9.0+PTX", np.int64(90), (np.int32(9), np.int32(0)), {90}]),
        ("sm_86", [8.6, np.float32(8.6), np.str_("8.6")]),
        ("sm_100", ["10.0", 10.0, 100, (10, 0)]),
        ("sm_90a", ["9.0a", "90a", "sm_90a"]),
        ("sm_80 sm_90", ["sm_80,sm_90", "8.0;9.0", "8.0 9.0", "80, 90", (80, 90), (8.0, 9.0)]),
        ("sm_80 sm_90", [[(8, 0), (9, 0)], np.array([80, 90]), ["8.0", 90], iter([80, 90])]),
    ],
)
def test_architectures(expected, spellings):
    assert {" ".join(arch_names(spelling)) for spelling in spellings} == {expected}


@pytest.mark.parametrize(
    "wrong", [9, "9", 9.05, "7.5", (9, 1), (9, 0, 0), True, "", [], [None], b"90", "H100", object]
)
def test_what_names_no_architecture(wrong):
    with pytest.raises(ks.errors.ArgumentError, match="sm_90"):
        ks.capture(add_one, (X,), archs=wrong)


def test_every_function_that_takes_an_architecture():
    op = ks.capture(add_one, (X,), archs="8.0,9.0")
    assert op.archs == ["sm_80", "sm_90"]
    assert op.source("ptx", (8, 0)) == op.source("ptx", "sm_80")
    assert ks.compile(add_one, (X,), archs=(9, 0)).manifest.archs == ["sm_90"]
    assert ks.cuda(EMPTY, "k", archs="8.0, 9.0a").program.archs == ("sm_80", "sm_90a")
    with ks.emulate((8, 6)):
        assert ks.capture(add_one, (X,)).archs == ["sm_86"]
    with ks.target(8.9):
        assert torch.cuda.get_device_capability() == (8, 9)


def test_numpy_scalars_and_keywords(kind, device):
    x, dim = X.to(device), torch.export.Dim("n", min=np.int64(1), max=np.int64(9))
    example = (x, np.float32(2), np.int64(3), np.False_)
    shapes = ({np.int64(0): np.int64(4)}, None, dim, None)
    exported = export(kind, scaled, *example, dynamic_shapes=shapes)
    for result in (
        exported(x, 0.5, 4, False),
        exported(x, np.float16(0.5), np.uint8(4), np.False_),
        exported(x, np.float64(0.5), negate=False, times=np.int32(4)),
        exported(negate=False, times=4, scale=0.5, x=x),
    ):
        assert result.tolist() == [2] * 4
    for args, keywords, cause in (
        ((x, 1.0, np.int64(10), False), {}, "outside its declared range"),
        ((x, 1.0, 1, np.True_), {}, "negate was fixed to False"),
        ((x, 1.0, 1), {"negated": False}, "there is no argument negated"),
        ((x, 1.0, 1, False), {"scale": 2.0}, "scale was given both"),
        ((x,), {"times": 1}, "lacks scale, negate"),
    ):
        with pytest.raises(ks.Error, match=rf"test_spellings\.py:\d+: .*{cause}"):
            exported(*args, **keywords)


def test_numbers_in_options(emulated):
    options = {"dynamic_shapes": np.True_, "tactics": np.int64(0)}
    for most in (1e2, np.int32(100)):
        compiled = ks.compile(add_one, (X,), dynamic_max=most, **options)
        assert compiled.manifest.ranges["x"][2] == [100]
    assert compiled.verify(tolerance=np.float32(1e-3)).checked
    op = ks.capture(add_one, (X,), ({0: torch.export.Dim("n", max=1e2)},))
    assert op.summary()["ranges"] == {"n": [0, 100]}
    with pytest.raises(ks.errors.UnavailableError):
        ks.do_bench(int, warmup_ms=np.float32(1), rep_ms=np.int64(1))


def test_numpy_scalars_in_the_kernel_library():
    x, weight = torch.ones(1, 4, 8, 8, 64).half(), torch.ones(64, 3, 3, 3, 64).half()

    def captured(stride):
        return ks.capture(lambda *a: kernels.conv3d(*a, stride=stride), (x, weight), archs=90)

    assert captured(np.int64(2)).summary() == captured(2).summary()


def test_numpy_scalars_in_a_cuda_launch():
    def launching(number, truth):
        kernel = ks.cuda(
            EMPTY, "k", defines={"N2": number(2)}, aligned=number(4), multiple_of={1: number(2)}
        )
        return lambda x: kernel[number(1), number(1)](x, number(2), truth, template=number(3))

    ops = [ks.capture(launching(*a), (X,), archs=90) for a in ((int, True), (np.int32, np.True_))]
    assert ops[0].summary() == ops[1].summary()


@pytest.mark.parametrize("spell", [str, Path, os.fsencode])
def test_the_home_folder(emulated, home, spell):
    ks.capture(add_one, (X,)).save(spell("~/add.ksop"))
    assert ks.Op.load(spell("~/add.ksop"))(X).tolist() == [2] * 4
    assert ks.compile(add_one, (X,), out_dir=spell("~/out")).out_dir == home / "out"
    ks.extract_libs(spell("~/out"), spell("~/copy"), "onnx")
    assert ks.load(spell("~/copy")).out_dir == home / "copy"
    config = ks.model_repository(spell("~/out"), spell("~/served"))
    assert f'"{home}/served/add_one/1/' in config.read_text()


def test_the_home_folder_in_cuda_sources(home):
    (home / "k.cu").write_text(EMPTY)
    for spell in (str, Path):
        program = ks.cuda(spell("~/k.cu"), "k", include_dirs=spell("~")).program
        assert (program.path, program.include_dirs) == (str(home / "k.cu"), (str(home),))


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, rows):
        return (self.linear(rows) + rows).relu()


def cubed(rows):
    return rows * rows * rows


WRAPPED = {
    "script": lambda: torch.jit.script(Scripted()),
    "trace": lambda: torch.jit.trace(Scripted(), X),
    "script function": lambda: torch.jit.script(cubed),
    "compiled module": lambda: torch.compile(Scripted(), backend="eager"),
    "compiled function": lambda: torch.compile(cubed, backend="eager"),
}


@pytest.mark.parametrize("how", WRAPPED)
def test_models_that_pytorch_has_wrapped(how):
    model, x = WRAPPED[how](), torch.randn(4)
    for _ in range(3):  # by now TorchScript has optimised its plan
        expected = model(x)
    with ks.emulate():
        compiled = ks.compile(model, (X,))
        assert compiled.name in ("Scripted", "cubed")
        torch.testing.assert_close(compiled(rows=x), expected)
        assert ks.load(compiled.out_dir).verify(model, (X,)).checked


class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Appends(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = {"sizes": [1]}

    def forward(self, x):
        self.seen["sizes"].append(1)
        return x * len(self.seen["sizes"])


@pytest.mark.parametrize(("module", "name"), [(Counts, "calls"), (Appends, "seen")])
def test_torchscript_that_changes_its_attributes_is_refused(emulated, module, name):
    with pytest.raises(ks.Error, match=f"changes its attribute {name}"):
        ks.compile(torch.jit.script(module()), (X,))


def test_a_reduction_that_names_no_dimension(kind, emulated):
    agree(export(kind, lambda x: x.amax(), X), torch.amax, torch.randn(4))


def compiled():
    return ks.compile(add_one, (X,))


def op():
    return ks.capture(add_one, (X,))


MISTAKES = {
    r"use kernship\.Op\.load": lambda _: ks.Op("add.ksop"),
    r"open it with kernship\.Op\.load": lambda at: op().save(f := at / "a.ksop") or ks.load(f),
    "the op's file must be a path, got NoneType": lambda _: op().save(None),
    "the op's file must be a path, got int": lambda _: ks.Op.load(3),
    "the export must be a path, got NoneType": lambda _: ks.load(None),
    "cannot read .*name too long": lambda _: ks.load("x" * 300),
    "cannot export .*name too long": lambda at: ks.compile(add_one, X, out_dir=at / ("x" * 300)),
    "out_dir .* null character": lambda _: ks.compile(add_one, X, out_dir="a\0"),
    "out_dir .* cannot encode": lambda _: ks.compile(add_one, X, out_dir="\ud800"),
    "dest_dir must be a path": lambda _: ks.extract_libs(compiled(), None),
    r"expected the result of kernship\.compile.*got Op": lambda at: ks.extract_libs(op(), at),
    "expected the result .*got function": lambda at: ks.model_repository(add_one, at),
    "unknown back end 'onxx'": lambda at: ks.extract_libs(compiled(), at, "onxx"),
    "unknown back end 3": lambda _: ks.compile(add_one, X, backends=3),
    "unknown back end tensor": lambda _: compiled().run(X, X),
    "as one tuple": lambda _: ks.compile(torch.add, X, X),
    "the name must be text, got int": lambda _: ks.capture(add_one, X, name=3),
    "Linear is a class": lambda _: ks.compile(torch.nn.Linear, X),
    "dynamic_max must be a whole number": lambda _: ks.compile(add_one, X, dynamic_max=10.5),
    "tactics must be a whole number": lambda _: ks.compile(add_one, X, tactics="2"),
    "tolerance must be a finite number": lambda _: compiled().verify(tolerance="1e-3"),
    "must be a strided tensor": lambda _: ks.capture(add_one, torch.nested.nested_tensor([X])),
    "until its lazy module": lambda _: ks.capture(add_one, torch.nn.LazyLinear(2).weight),
    "until that module has run": lambda _: op()(torch.nn.LazyLinear(2).weight),
    "outside its range": lambda _: ks.capture(torch.add, (X, 2**70), (None, torch.export.Dim("n"))),
    "there is no library": lambda _: ks.library_path(["runtime"]),
    "x must be a tensor, got ndarray": lambda _: compiled()(X.numpy()),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named(emulated, tmp_path, cause):
    with pytest.raises(ks.Error, match=cause):
        MISTAKES[cause](tmp_path)


@pytest.mark.parametrize("position", ["1.0", "true", "-1", "2", '"1"', "[1]", "null", "[" * 9999])
def test_a_damaged_tuning_record_is_a_missing_one(position):
    for text, expected in (("1", 1), (position, None)):
        cache.TUNING.store("key", f'{{"position": {text}}}'.encode(), "a record")
        assert stored_position("key", 2) == expected


@pytest.mark.cold_cache
def test_damaged_ptx_is_missing_until_it_is_compiled_again():
    def capture():
        return ks.capture(
            lambda x: ks.cuda(EMPTY, "k", archs="9.0a")[1, 1](x, 1, True, template=7), X, archs=90
        )

    text = (made := capture()).source("ptx")
    (file,) = cache.PTX.path("").parent.iterdir()
    file.write_bytes(b"\xff\xfe")
    with pytest.raises(ks.errors.UnavailableError, match="the cache has none"):
        made.source("ptx")
    capture()
    assert made.source("ptx") == text


@pytest.mark.parametrize("make", [torch.jit.script, lambda model: torch.jit.trace(model, X)])
def test_verify_sees_a_change_to_the_weights_of_torchscript(emulated, make):
    model = make(torch.nn.Sequential(torch.nn.Linear(X.shape[-1], 2)))
    compiled = ks.compile(model, (X,), backends=["onnx"])
    compiled.verify()
    next(model.parameters()).data.add_(1)
    with pytest.raises(ks.VerificationError):
        compiled.verify()
