"""Turn the traces of a model into an ONNX graph whose kernel calls are ops."""
