"""Compares kernship with eager PyTorch on the samples of PyTorch's own operator tests (OpInfo).

    PYTHONPATH=tests python -m operators.opinfo --help

A *case* is one sample of one operator in one dtype, exported once to one target: an op, or an ONNX
model. It is then run on several *variants* of the sample's tensors.

| Module | Job |
|---|---|
| `pool` | Hands out cases to worker processes, and replaces those that die |
| `cases` | Which samples and dtypes a seed selects |
| `variants` | Special values and other sizes |
| `eager` | The reference results |
| `rules` | What is out of scope, and what PyTorch leaves unspecified |
| `judging` | Whether two results differ beyond rounding |
| `trial` | Exports and runs one case |
| `report` | Outcomes, and their summary |
"""
