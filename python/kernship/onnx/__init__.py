"""Turns the traces of a model into an ONNX graph of kernship nodes and proven ONNX operators.

`placement` decides which operators stay ONNX, from the list in `listed`. `functional` rewrites each
trace as immutable values (`terms`), `merge` combines the traces, and `graph` writes the ONNX nodes.
`model` drives these stages.
"""
