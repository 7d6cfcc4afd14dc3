"""The PyTorch operators that may stay ONNX nodes, and the ONNX form of each.

`table` is the list. tests/operators/test_onnx_list.py proves each of its entries in each dtype.
"""
