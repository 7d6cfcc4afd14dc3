"""Decides whether a host may compute a model's float32 operators in TF32.

PyTorch has one setting for products, one for convolutions and one for recurrent layers. ONNX
Runtime and TensorRT have one for all. So a host uses TF32 only if PyTorch would for each kind of
operator that the model has.
"""

import onnx

from ..runtime.tensors import allows_tf32
from . import bundle

# In a model's metadata, this key says that the model's code changes the settings while it runs.
SETS_ITS_OWN = "kernship.sets_tf32"

_KINDS = {
    **dict.fromkeys(("Einsum", "Gemm", "MatMul"), "matmul"),
    **dict.fromkeys(("Conv", "ConvTranspose"), "conv"),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), "rnn"),
}


class Tf32Rule:
    """Applies PyTorch's settings, as they are at each call, to one model."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._sets_its_own = any(entry.key == SETS_ITS_OWN for entry in model.metadata_props)
        self._kinds = set[str]()
        for node in bundle.nodes(model.graph):
            if not node.domain and node.op_type in _KINDS:
                self._kinds.add(_KINDS[node.op_type])
                # PyTorch has a float32 kernel of its own for depthwise convolutions.
                if any(item.name == "group" and item.i > 1 for item in node.attribute):
                    self._kinds.add("matmul")

    def allows(self) -> bool:
        return not self._sets_its_own and all(map(allows_tf32, self._kinds or ["matmul"]))

    def eager_may_use_it(self) -> bool:
        return self._sets_its_own or any(map(allows_tf32, self._kinds))
