import pytest
import torch
from support import agree, dim, export

SIZE, GROUP = 4096, 128


@pytest.mark.gpu
def test_a_4_bit_linear_layer_called_twice(kind):
    import gemlite

    layer = gemlite.GemLiteLinear(4, GROUP, SIZE, SIZE, gemlite.DType.FP16, gemlite.DType.FP16)
    weights = torch.randint(16, (SIZE, SIZE), dtype=torch.uint8, device="cuda")
    scales = (torch.rand(SIZE * SIZE // GROUP, 1, device="cuda") / 200).half()
    layer.pack(weights, scales, torch.full_like(scales, 7.5), None)
    tensors, settings = layer.get_tensor_args(), layer.get_meta_args()
    dense = ((weights.view(-1, GROUP) - 7.5) * scales).view(SIZE, SIZE)

    def twice(x, *held):
        for _ in range(2):
            x = gemlite.core.forward_functional(x, None, [*held], settings) if held else layer(x)
        return x

    def plain(x, *_):
        return (x.float() @ dense.T @ dense.T).half()

    held = tensors if kind == "op" else []
    shapes = [{0: dim("rows", 1024)}, *[None] * len(held)]
    run = export(kind, twice, torch.randn(8, SIZE).half(), *held, dynamic_shapes=shapes)
    for rows in (1, 2, 33, 64, 65, 1024):
        # The library splits its sums across programs, and adds them atomically in float16.
        x = torch.randn(rows, SIZE).half()
        agree(run, twice, x, *held, device="cuda", tolerance=2e-2)
        agree(run, plain, x, *held, device="cuda", tolerance=2e-2)
