"""Turns the traces of a model into an ONNX graph whose kernel launches are kernship ops.

`functional` rewrites each trace as immutable values (`terms`), `merge` combines the traces, and
`graph` writes the ONNX nodes. `model` drives these stages.
"""
