"""For each entry of the ONNX list, the calls that prove it.

A case takes `weight`, which makes a constant of the dtype under test. It returns a function, and
the shape of each input. A letter in a shape is a dynamic size, which is also tried at 0 and 1.
"""

import torch
import torch.nn.functional as F


def linear(weight):
    w, b, v = weight(5, 8), weight(5), weight(8)

    def model(x, y, z, given):
        constant = F.linear(x, w, b), F.linear(y, w, b), F.linear(y, w), F.linear(z, w, b)
        return *constant, F.linear(y, v), F.linear(x, given), F.linear(given.T, given.T, v)

    return model, ("n", 8), ("n", 3, 8), (8,), ("k", 8)


def matmul(weight):
    w = weight(4, 3)

    def model(a, b, v, c, d):
        plain = a @ b, a.T @ a, v @ b, a @ v, v @ v, b.T @ v, c @ b, c @ v
        batched = c @ d, a @ d, v @ d, c[None] @ d.expand(2, 1, -1, -1), d.mT @ c.mT, d @ w
        return *plain, *batched, a.mm(b), c.bmm(d.expand(len(c), -1, -1)), a.mv(v), v.dot(v)

    return model, ("n", "k"), ("k", 4), ("k",), ("n", 2, "k"), (1, "k", 4)


def add_product(weight):
    bias = weight(4)

    def model(a, b, c, v, stack):
        return (
            torch.addmm(bias, a, b),
            torch.addmm(c, a, b),
            torch.addmm(c, a, b, beta=0),
            torch.addmm(c, a, b, beta=-0.5, alpha=0.125),
            torch.addmv(c[:, 0], a, v, alpha=2),
            torch.baddbmm(bias[:2], stack, stack.mT, beta=0, alpha=2**-20),
            torch.baddbmm(bias[:2], stack, stack.mT),
        )

    return model, ("n", "k"), ("k", 4), ("n", 4), ("k",), ("n", 2, "k")


def einsum(weight):
    w = weight(3, 2, 5)

    def model(a, b, c):
        return (
            torch.einsum("ij,kj->ik", a, a),
            torch.einsum("ij,ij", a, a),
            torch.einsum("bik,bjk->jbi", b, b),
            torch.einsum("...k,jk", b, a),
            torch.einsum("nhd,hde->ne", c, w),
            torch.einsum("...ik,...jk->...ij", b, a[None]),
            torch.einsum("nhd, nhk -> dnk", c, b),
        )

    return model, ("n", "k"), ("n", 3, "k"), ("n", 3, 2)


def convolution(weight):
    w1, w2, w3, deep, b = (
        weight(4, 2, 3),
        weight(4, 4, 3, 2),
        weight(4, 2, 2, 2, 2),
        weight(4, 1, 3, 3),
        weight(4),
    )

    def model(line, image, volume, given):
        return (
            F.conv1d(line, w1, b, 2, 1, groups=2),
            F.conv1d(line, given, dilation=2),
            F.conv2d(image, w2, b, (2, 1), (1, 0)),
            F.conv2d(image, deep, padding=1, groups=4),
            F.conv3d(volume, w3, b, padding=1),
            F.conv_transpose1d(line, w1, b, 3, 1, 2, groups=2, dilation=2),
            F.conv_transpose2d(image, w2, b, 2, (1, 0), (0, 1)),
            F.conv_transpose3d(volume, w3[:2]),
        )

    return model, ("n", 4, 7), ("n", 4, 6, 5), ("n", 2, 3, 3, 3), (3, 4, 2)


def recurrent(weight):
    def parameters(gates, widths, biased):
        shapes = [[(gates * 3, n), (gates * 3, 3), *[(gates * 3,)] * 2 * biased] for n in widths]
        return [weight(*shape) for layer in shapes for shape in layer]

    deep, plain, gru = (
        parameters(4, (4, 4, 6, 6), 1),
        parameters(4, (4,), 0),
        parameters(3, (4, 4), 1),
    )

    def model(x, h, c):
        return (
            *torch.lstm(x, (h, c), deep, True, 2, 0.0, False, True, False),
            *torch.lstm(
                x.transpose(0, 1), (h[:1], c[:1]), plain, False, 1, 0.0, False, False, True
            ),
            *torch.gru(x, h[:2], gru, True, 1, 0.0, False, True, False),
        )

    return model, (2, "n", 4), (4, "n", 3), (4, "n", 3)


def batch_norm(weight):
    mean, variance, scale, shift = weight(3) * 20, weight(3).abs(), weight(3), weight(3)

    def model(*inputs):
        return [
            F.batch_norm(x, mean, variance, *affine)
            for x in inputs
            for affine in ((scale, shift), ())
        ]

    return model, (5, 3), (2, 3, 4), (2, 3, 4, 2), ("n", 3, 4, 2)


def _arithmetic(weight, *operators):
    w = weight(8)

    def model(x, y, column, scalar):
        pairs = [(x, y), (x, column), (scalar, x), (x, w), (w, x), (x, 1), (x, -0.375), (x, 4096)]
        return [operator(a, b) for operator in operators for a, b in pairs]

    return model, ("n", 8), ("n", 8), ("n", 1), ()


def add(weight):
    return _arithmetic(weight, torch.add, torch.sub)


def multiply(weight):
    return _arithmetic(weight, torch.mul, torch.div)


def _unary(*functions):
    return lambda weight: (lambda x: [function(x) for function in functions], ("n", 32))


negate = _unary(torch.neg)
relu = _unary(torch.relu)
tanh = _unary(torch.tanh)
leaky_relu = _unary(lambda x: F.leaky_relu(x, 0.125))
hardtanh = _unary(F.hardtanh, F.relu6, lambda x: F.hardtanh(x.relu(), -2, 0.5))
sigmoid = _unary(torch.sigmoid)
silu = _unary(F.silu)
gelu = _unary(F.gelu)


def softmax(weight):
    def model(x, y, long):
        return x.softmax(0), x.softmax(1), y.softmax(1), y.softmax(-1), long.softmax(1)

    return model, ("n", "k"), ("n", 3, 2), (4, 2500)


def layer_norm(weight):
    scale, shift = weight(8), weight(8)

    def model(x, y):
        return (
            F.layer_norm(x, [8], scale, shift),
            F.layer_norm(x, [8], scale, eps=1e-12),
            F.layer_norm(x, [3, 8]),
            F.layer_norm(y + 200, [8], scale, shift),
        )

    return model, ("n", 3, 8), (2, 4, 8)


def average_pool(weight):
    def model(x):
        padded = (F.avg_pool2d(x, 3, (2, 1), 1, count_include_pad=count) for count in (True, False))
        return F.avg_pool2d(x, 2), F.avg_pool2d(x, (1, 3)), *padded

    return model, ("n", 2, 5, 6)


def mean_of_images(weight):
    return (lambda x: (F.adaptive_avg_pool2d(x, 1), x.mean((3, -2)))), ("n", 5, 3, 4)


def cat(weight):
    w = weight(2, 4)

    def model(x, y):
        return torch.cat([x, y, w]), torch.cat([x, x], -1), torch.cat([y])

    return model, ("n", 4), ("k", 4)


def steps(weight):
    """Listed operators that keep the shape [2, 4, 4, 4], to be put next to each other."""
    w, kernel, vector, column = weight(4, 4), weight(4, 4, 1, 1), weight(4), weight(4, 1, 1)
    variance, shift = weight(4).abs() + 0.5, weight(4).abs() + 4
    return {
        "linear": lambda x, y: F.linear(x, w, vector),
        "matmul": lambda x, y: x @ y.mT,
        "convolution": lambda x, y: F.conv2d(x, kernel, vector),
        "batch_norm": lambda x, y: F.batch_norm(x, vector, variance, vector, vector),
        "add": lambda x, y: x + y,
        "add_channels": lambda x, y: x + column,
        "scale": lambda x, y: x * 4096,
        "scale_channels": lambda x, y: x * column,
        "divide": lambda x, y: y / x,
        "relu": lambda x, y: x.relu(),
        "relu6": lambda x, y: F.relu6(x),
        "tanh": lambda x, y: x.tanh(),
        "sigmoid": lambda x, y: x.sigmoid(),
        "gelu": lambda x, y: F.gelu(x),
        "softmax": lambda x, y: x.softmax(-1),
        "layer_norm": lambda x, y: F.layer_norm(x.flatten(0, 1), [4], vector, shift).view(x.shape),
        "transpose": lambda x, y: x.mT,
    }
