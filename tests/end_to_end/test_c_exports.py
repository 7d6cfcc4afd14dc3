"""What ks.compile writes is what the C interface reads. tests/cpp has the damaged files."""

import contextlib
import ctypes
import importlib.util
import os
from pathlib import Path

import pytest
import torch
import triton
from support import ROOT, output_of
from transformers import LlamaConfig, LlamaForCausalLM

import kernship as ks

LIBRARY = Path(ks.library_path("runtime"))
CUDA_HEADERS = Path(triton.__file__).parent / "backends/nvidia/include"


def run_program(source, device, folder, *words):
    """Builds a C++ program with no headers but ours and CUDA's, and runs its main() here."""
    driver = "-l:libcuda.so.1" if device == "cuda" else Path(__file__).with_name("host_cuda.cpp")
    built = folder / "program.so"
    output_of(
        *("c++", "-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", built),
        *(f"-I{LIBRARY.parents[1]}/include", f"-I{CUDA_HEADERS}", f"-Wl,-rpath,{LIBRARY.parent}"),
        *(ROOT / source, driver, LIBRARY),
    )
    arguments = [os.fsencode(str(word)) for word in (source, *words)]
    return ctypes.CDLL(built).main(len(arguments), (ctypes.c_char_p * len(arguments))(*arguments))


def test_the_example_generates_the_tokens_of_transformers(device, tmp_path, capfd):
    spec = importlib.util.spec_from_file_location("example", ROOT / "examples/cpp/export_llama.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,
    )
    model, prompt = LlamaForCausalLM(config).eval().to(device), [3, 9, 27]
    expected = example.greedy_tokens(model, prompt, 6)
    assert len(set(expected)) > 3
    example.export(model, tmp_path / "llama", 16, None)
    capfd.readouterr()
    status = run_program(
        "examples/cpp/generate.cpp", device, tmp_path, tmp_path / "llama", 6, *prompt
    )
    printed = capfd.readouterr()
    assert status == 0, printed.err
    assert [*map(int, printed.out.split())] == expected


class Opened:
    """A context of the C interface, for an export of one input and one output."""

    def __init__(self, folder):
        self.library, self.handle = ctypes.CDLL(LIBRARY), ctypes.c_void_p()
        self.library.ks_last_error.restype = ctypes.c_char_p
        self.call("ks_open", os.fsencode(folder), 0, ctypes.byref(self.handle))

    def call(self, name, *arguments):
        if getattr(self.library, name)(*arguments):
            raise RuntimeError(self.library.ks_last_error().decode())

    def run(self, x, out):
        """On the default stream. A DLPack capsule points to a DLTensor."""
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        capsules = [torch.utils.dlpack.to_dlpack(tensor) for tensor in (x, out)]
        given, result = (pointer(capsule, b"dltensor") for capsule in capsules)
        arguments, size = (ctypes.c_size_t * 4)(given, 1, 0, 0), ctypes.c_size_t()
        self.call("ks_workspace_size", self.handle, arguments, ctypes.byref(size))
        workspace = torch.empty(size.value + 256, dtype=torch.uint8, device=x.device)
        aligned = ctypes.c_void_p(workspace.data_ptr() + -workspace.data_ptr() % 256)
        outputs = ctypes.c_void_p(result), ctypes.c_size_t(1)
        self.call("ks_run", self.handle, arguments, *outputs, aligned, size, None)
        return out

    def close(self):
        self.library.ks_context_free(self.handle)


class Assorted(torch.nn.Module):
    """Has weights of many dtypes and layouts, in a file of more than one chunk of the checksum."""

    def __init__(self):
        super().__init__()
        self.large = torch.nn.Buffer(torch.randn(5 << 20))
        self.permuted = torch.nn.Buffer(torch.randn(4, 1, 2, 3).permute(2, 1, 3, 0))
        self.complex = torch.nn.Buffer(torch.randn(4, dtype=torch.complex64))
        self.steps = torch.nn.Buffer(torch.tensor(7))
        self.total = torch.nn.Buffer(torch.zeros(4))
        dtypes = (torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float8_e4m3fn)
        self.small = [torch.arange(4.0).to(dtype) for dtype in dtypes]

    def forward(self, x):
        self.steps += 1
        self.total += x
        small = sum(tensor.float() for tensor in self.small)
        weights = self.large[-4:] + self.permuted[1, 0, 2] + self.complex.imag + small
        return self.total * self.steps + weights


def test_weights_and_state_of_every_kind(device, tmp_path):
    with torch.device(device):
        model, x = Assorted(), torch.randn(4)
    ks.compile(model, (x,), backends=["native"], out_dir=tmp_path / "out")
    expected = [model(x), model(x)]
    with contextlib.closing(Opened(tmp_path / "out")) as opened:
        # Exporting again, from the state that the model now has, removes the opened files.
        ks.compile(model, (x,), backends=["native"], out_dir=tmp_path / "out")
        for _ in range(2):
            torch.testing.assert_close([opened.run(x, x.clone()) for _ in expected], expected)
            opened.call("ks_reset_state", opened.handle, None)
    with contextlib.closing(Opened(tmp_path / "out")) as opened:
        torch.testing.assert_close(opened.run(x, x.clone()), model(x))


@pytest.mark.gpu
def test_freeing_waits_for_launches_in_flight(tmp_path):
    with torch.device("cuda"):
        model, x = Assorted(), torch.randn(4)
    ks.compile(model, (x,), backends=["native"], out_dir=tmp_path / "out")
    opened, expected, out = Opened(tmp_path / "out"), model(x), x.clone()
    opened.run(x, out)
    opened.call("ks_reset_state", opened.handle, None)
    torch.cuda._sleep(10**9)
    opened.run(x, out.zero_())
    assert not torch.cuda.current_stream().query()
    opened.close()
    assert torch.cuda.current_stream().query()
    torch.testing.assert_close(out, expected)
