import subprocess
import sys

import torch
from recording import Map, run_example
from support import node_ops

import kernship as ks


def test_three_languages_become_one_node_that_needs_none_of_them(driver, tmp_path):
    folder = run_example("mixed_example", tmp_path) / "mixed_layer"
    compiled = driver.learn(ks.load(folder))
    assert len(node_ops(compiled)) == 1
    norm, gemm, relu = driver.of(compiled, torch.ones(129, 1024).half())[1]
    assert Map.of(gemm.params[0]).address in norm.words[1:]
    assert (gemm.words[2], relu.words[2]) == (relu.words[0], 129 * 512)

    script = f"""
import sys
sys.modules.update(dict.fromkeys(["tilelang", "tvm", "cuda.tile", "cutlass", "triton"]))
import torch, kernship as ks
from kernship import _native, emulation
emulation.handle_launch = lambda launch: print(launch.grid[0])
emulation._switch(90)
import ctypes, os; ctypes.CDLL(_native.__file__, mode=os.RTLD_GLOBAL)
ks.load({str(folder)!r})(torch.ones(129, 1024).half())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == [str(seen.grid[0]) for seen in (norm, gemm, relu)], done.stderr
