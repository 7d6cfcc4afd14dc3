"""Turns a run of ordinary operators into Triton launches, with TorchInductor's code generator.

startup   imports Inductor
graph     traces the run into an FX graph of the operators that Inductor knows
codegen   calls Inductor, with no GPU and no compiler, and with our `corrections`
shapes    gives PyTorch the run's sizes, and records what is assumed about them
kernels   reads the kernels out of the generated module
wrapper   runs the generated module's host code, and records its launches
tuning    chooses each kernel's block sizes
"""

from . import startup

startup.import_inductor()
