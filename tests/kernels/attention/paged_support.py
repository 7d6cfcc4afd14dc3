"""Helpers for the tests of the kernels that read a paged cache."""

import torch

import kernship as ks


def data_for(module, device, **cfg):
    return {name: x.to(device) for name, x in module.prepare_data(**cfg).items()}


def run(module, data, **cfg):
    return module.get_kernel(**cfg)(**data)


def check(module, data, out, **cfg):
    module.check_correctness(data | {"out": out}, **cfg)


def check_exported(module, device, batches, **cfg):
    """An op captured at `cfg` is right for each batch of lengths."""
    data, shapes = data_for(module, "cpu", **cfg), module.get_dynamic_shapes()
    function = module.get_kernel(**cfg)
    op = ks.capture(function, (*data.values(),), [shapes[name] for name in data], ["sm_90"])
    for lengths in batches:
        other = cfg | {"lengths": lengths}
        data = data_for(module, device, **other)
        check(module, data, op(*data.values()), **other)


def run_unaligned(module, data, name):
    x = data[name]
    return run(module, data | {name: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)})


def with_strided_table(data):
    """Views whose gaps would be refused or give NaN if they were read."""
    table, lengths = data["page_table"], data["lengths"]
    wider = torch.nn.functional.pad(table, (1, 2), value=-1)
    yield data | {"page_table": wider[:, 1:-2]}
    spaced = torch.stack([lengths, torch.full_like(lengths, -1)], 1)
    yield data | {"page_table": table.T.contiguous().T, "lengths": spaced[:, 0]}
