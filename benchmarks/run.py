"""Run every benchmark. Needs an NVIDIA GPU, the CUDA toolkit, CMake and onnxruntime-gpu."""

import itertools

import device_time
import export_time
import launch_overhead
import llama_decode
from report import show

if __name__ == "__main__":
    show(
        itertools.chain(
            launch_overhead.measure(),
            device_time.measure(),
            export_time.measure(),
            llama_decode.measure(),
        )
    )
