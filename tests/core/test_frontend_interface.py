"""What any language gets, shown with the example of an outside one and with hand-made launches."""

import dataclasses
import functools
import struct
import sys
import threading
import tomllib

import pytest
import torch
from recording import EXAMPLES, Map
from support import ROWS, dim, export, refused_at

import kernship as ks
from kernship.frontends import host, plugins
from kernship.frontends.cuda import toolkit
from kernship.frontends.launches import Address, Kernel, Launch, Number, Struct, Tiles, record
from kernship.frontends.recorder import current_recorder


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the example's package visible as pip would, in the given version."""

    def forget():
        plugins.entry_points.cache_clear()
        plugins._version.cache_clear()

    def installed(version="1.0"):
        source, info = EXAMPLES / "own_language", tmp_path / f"formula-{version}.dist-info"
        groups = tomllib.loads((source / "pyproject.toml").read_text())["project"]["entry-points"]
        ((group, entries),) = groups.items()
        info.mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: formula\nVersion: {version}\n"
        )
        lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.syspath_prepend(source)
        forget()

    yield installed
    for name in ("formula", "formula_frontend"):
        sys.modules.pop(name, None)
    forget()


def affine(x, a):
    from formula import Formula  # so that the first trace is under way by then

    y = torch.empty_like(x)
    Formula("a * x + 1")(y, x, a)  # refused
    return y


@pytest.mark.parametrize("how", ["op", "model", "jit"])
def test_an_outside_language_is_found_by_its_entry_point(install, driver, how):
    install()
    if how == "jit":
        run = ks.jit(affine, strict=True)
    else:
        run = export(how, affine, torch.ones(8), 2.0, dynamic_shapes=({0: dim("n", 999)}, None))
    for n, a in ((5, 0.5), (257, -3.0)):
        x = torch.ones(n)
        y, (seen,) = driver.of(run, x, a)
        assert b"".join(seen.params) == struct.pack("<QQfi", y.data_ptr(), x.data_ptr(), a, n)
        assert (seen.grid, seen.block) == ((-(-n // 256), 1, 1), (256, 1, 1))


def test_verify_gives_a_language_copies_that_no_other_thread_sees(install, driver, monkeypatch):
    install()
    from formula import Formula

    def launch(_, y, x, a):
        with torch._C.DisableTorchFunction():  # as C++ reads tensors
            addresses.append((y.data_ptr(), model.total.data_ptr()))

    class Totalling(torch.nn.Module):
        def forward(self, x):
            Formula("x")(self.total, x, 0.0)
            return x

    model, addresses = Totalling(), []
    model.register_buffer("total", torch.zeros(8))
    own = model.total.data_ptr()
    monkeypatch.setattr(Formula, "__call__", launch)
    driver.learn(export("model", model, torch.ones(8))).verify()
    assert addresses
    assert all(given != own == kept for given, kept in addresses)


def test_each_architecture_gets_its_binary(install):
    install()

    def in_place(y, x):
        from formula import Formula

        Formula("x")(y, x, 0.0)

    shapes = ({0: dim("m")}, {0: dim("n")})
    op = ks.capture(in_place, (torch.ones(9), torch.ones(8)), shapes, ["sm_80", "sm_90"])
    summary = op.summary()
    assert sorted(b["arch"] for b in summary["binaries"]) == ["sm_80", "sm_90"]
    assert [i["written"] for i in summary["inputs"]] == [True, False]
    with ks.emulate(), pytest.raises(ks.Error, match="it assumes that y is as long as x"):
        op(torch.ones(3), torch.ones(4))
    with ks.emulate(), pytest.raises(ks.Error, match="formula needs a GPU"):
        op(torch.ones(4), torch.ones(4))


def test_an_unsupported_release_names_what_to_install(install):
    install("2.1")
    with refused_at(affine, "needs formula>=1,<2, and 2.1 is installed; run: pip install 'formula"):
        ks.capture(affine, (torch.ones(8), 2.0), archs="sm_90")
    assert ks.capture(torch.zeros_like, (torch.ones(8),), archs="sm_90").summary()["outputs"]


@pytest.mark.parametrize(("version", "cause"), [("1.0", "did not start"), ("2.1", "2.1 is inst")])
def test_a_front_end_that_cannot_start_is_named_only_in_a_failure(install, version, cause):
    install(version)
    import formula

    del formula.THREADS
    assert ks.capture(torch.zeros_like, (torch.ones(8),), archs="sm_90").summary()["outputs"]
    with pytest.raises(ks.Error, match=f"A possible cause: .*{cause}"):
        ks.capture(affine, (torch.ones(8), 2.0), archs="sm_90")


def test_a_missing_distribution_names_what_to_install():
    absent = plugins.FrontEnd("Absent", "no-such-thing", ">=1", "kernship[absent]", (), print)
    with pytest.raises(ks.Error, match=r"not installed; run: pip install 'kernship\[absent\]'"):
        absent.release()


def test_other_threads_keep_the_original(install):
    install()
    from formula import Formula

    calls = []
    Formula.__call__ = lambda *_: calls.append(threading.current_thread().name)

    def wrapper(x):
        thread = threading.Thread(target=Formula("x"), name="other")
        thread.start()
        thread.join()
        return affine(x, 1.0)

    assert ks.capture(wrapper, (torch.ones(8),), archs="sm_90").summary()["binaries"]
    assert set(calls) == {"other"}


@functools.cache
def kernel(parameters, body="", prelude=""):
    text = f'{prelude}\nextern "C" __global__ void k({parameters}) {{ {body} }}'
    built = toolkit.compile_source(text, "k.cu", {}, ["-arch=sm_90"], [])
    return Kernel("k", "k", 90, built.cubin, built.ptx, text)


BUNDLE = """struct alignas(64) Map { char bytes[128]; };
struct Bundle { const float* from; short n; float* to; long long stride; Map map; };"""


def test_a_struct_is_packed_by_its_members_offsets(driver, kind):
    compiled = kernel("char c, Bundle b", "b.to[b.n] = b.from[b.stride];", BUNDLE)

    def wrapper(x, y):
        tiles = Tiles(Address(x), 7, [8, len(x)], [32], [8, 2], [1, 2], 0, 1, 2, 1)
        members = {
            64: tiles,
            0: Address(x, offset=4 * len(x)),
            8: Number(-len(x), torch.int16),
            16: Address(y),
            24: None,
        }
        arguments = [("c", Number(len(x) > 4, torch.bool)), ("b", Struct(192, members))]
        record(current_recorder(), Launch(compiled, arguments, [1], [1]))
        return y

    shapes = ({0: dim("n")}, None)
    run = export(kind, wrapper, torch.ones(4, 8), torch.ones(99), dynamic_shapes=shapes)
    for n in (3, 9, 9, 3):
        x, y = torch.ones(n, 8), torch.ones(99)
        _, (seen,) = driver.of(run, x, y)
        head = struct.pack("<Qh6xQ40x", x.data_ptr() + 4 * n, -n, y.data_ptr())
        assert seen.params[0] == bytes([n > 4])
        assert seen.params[1][:64] == head
        assert Map.of(seen.params[1][64:]) == (
            x.data_ptr(),
            (8, n),
            (32,),
            (8, 2),
            (1, 2),
            7,
            0,
            1,
            2,
            1,
        )
    if kind == "op":
        assert [i["written"] for i in run.summary()["inputs"]] == [False, True]
        assert "b=struct(192 bytes), b@0=" in run.describe()


def test_parameters_are_held_to_the_cubins_table():
    compiled = kernel("float* x, int n")

    def wrapper(x):
        arguments = [("x", Address(x)), ("n", Number(len(x), torch.int64))]
        record(current_recorder(), Launch(compiled, arguments, [1], [1]))  # refused

    with refused_at(wrapper, r"parameters of \[8, 8\] bytes, and its cubin takes \[8, 4\]"):
        ks.capture(wrapper, (torch.ones(8),), archs="sm_90")


def test_the_first_case_that_fits_runs(driver):
    compiled = kernel("float* x")

    def wrapper(x):
        general = Launch(compiled, [("x", Address(x))], [1], [3], assume=[(len(x) != 7, "not 7")])
        even = dataclasses.replace(general, block=[2], assume=[(len(x) % 2 == 0, "even")])
        aligned = dataclasses.replace(even, block=[1], arguments=[("x", Address(x, 16))])
        record(current_recorder(), aligned, even, general)

    op, memory = ks.capture(wrapper, (torch.ones(8),), ROWS), torch.ones(64)
    blocks = [driver.of(op, x)[1][0].block[0] for x in (memory[:8], memory[1:9], memory[:9])]
    assert blocks == [1, 2, 3]
    with pytest.raises(ks.Error, match="it assumes that not 7"):
        op(memory[:7])


def test_a_launchers_arithmetic_is_that_of_c(driver):
    compiled = kernel("int quotient, int remainder, int chosen")

    def wrapper(x, y):
        a, b = len(x) - 5, 2 * len(y) - 5
        either = host.either(a > 2, host.both(b > 0, a < 0))
        values = (host.truncated_div(a, b), host.truncated_mod(a, b), host.select(either, a, b))
        arguments = [("n", Number(value, torch.int32)) for value in values]
        assume = [(host.fits(a * 30, 8), "it fits a char")]
        record(current_recorder(), Launch(compiled, arguments, [1], [1], assume=assume))

    op = ks.capture(wrapper, (torch.ones(8), torch.ones(3)), ({0: dim("m", 12)}, {0: dim("n", 4)}))
    for m, n in ((m, n) for m in range(1, 10) for n in range(1, 5)):
        a, b = m - 5, 2 * n - 5
        (seen,) = driver.of(op, torch.ones(m), torch.ones(n))[1]
        chosen = a if a > 2 or (b > 0 and a < 0) else b
        assert seen.words == [int(a / b), a - int(a / b) * b, chosen]
    with pytest.raises(ks.Error, match="it fits a char"):
        op(torch.ones(10), torch.ones(1))


TMA = "[%0, {0}]"
WRITES = {
    "a[0] = b[0];": "a",
    "a[(int)b[0]] = c[threadIdx.x];": "a",
    "atomicAdd(b, a[0]);": "b",
    "(n ? a : b)[0] = c[0];": "ab",
    "if ((size_t)b % 16 == 0) a[0] = b[0];": "a",
    "float* p = c; for (int i = 0; i < n; ++i) { *p = a[i]; p = b + i; }": "bc",
    "float* table[] = {a, b, a, a, b}; *table[n] = c[0];": "ab",
    "__shared__ float* s; s = b; __syncthreads(); s[n] = c[0];": "b",
    "outside(b); a[0] = c[0];": "ab",
    'asm volatile("{ .reg .b64 t; add.s64 t, %0, 4; red.global.add.f32 [t], %1; }" :: "l"(c), "f"(a[0]));': "c",  # noqa: E501
    'asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(n), "l"(b));': "",
    'asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;" :: "l"(b), "r"(n));': "b",  # noqa: E501
    'asm volatile("prefetch.tensormap [%0];" :: "l"(&m));': "",
    f'asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%1], {TMA}, [%1];" :: "l"(&m), "r"(n));': "",  # noqa: E501
    f'asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group {TMA}, [%1];" :: "l"(&m), "r"(n));': "m",  # noqa: E501
    "((char*)a)[0] = m.bytes[n];": "am",
}


@pytest.mark.parametrize("body", WRITES)
def test_writes_are_read_from_ptx(body):
    prelude = BUNDLE + "__device__ __noinline__ void outside(float* p) { p[threadIdx.x] = 1; }"
    compiled = kernel(
        "float* a, float* b, float* c, const __grid_constant__ Map m, int n", body, prelude
    )
    found = "".join(name for at, name in enumerate("abcm") if compiled.may_write(at, 0, 128))
    assert found == WRITES[body]


@pytest.mark.parametrize(
    ("body", "widths"),
    [
        ("a[n] = b[n];", [4, 4]),
        ("((float4*)a)[n] = make_float4(b[n], 1, 2, 3);", [16, 4]),
        ("((char*)a)[n] = __ldg((const float2*)b + n).x * __ldg((const float2*)b + n).y;", [1, 8]),
        ("atomicAdd((double*)a, 1.0);", [8, 1]),
        ("*(float**)a = b;", [8, 16]),
    ],
)
def test_alignment_is_read_from_ptx(body, widths):
    assert [*map(kernel("float* a, float* b, int n", body).widest_access, (0, 1))] == widths


def test_without_ptx_everything_counts_as_written():
    assert dataclasses.replace(kernel("const float* x"), ptx="").may_write(0, 0, 8)
