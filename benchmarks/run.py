"""Run every benchmark. Needs an NVIDIA GPU, the CUDA toolkit, CMake and onnxruntime-gpu."""

import itertools

import attention_time
import device_time
import export_time
import jit_overhead
import launch_overhead
import layer_time
import llama_decode
import operator_time
import path_growth
import scale
from report import show

if __name__ == "__main__":
    show(
        itertools.chain(
            launch_overhead.measure(),
            jit_overhead.measure(),
            device_time.measure(),
            operator_time.measure(),
            attention_time.measure(),
            export_time.measure(),
            path_growth.measure(),
            scale.measure(),
            llama_decode.measure(),
            layer_time.measure(),
        )
    )
