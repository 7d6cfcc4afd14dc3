"""PyTorch's symbolic numbers, which stand for sizes in the user's code during a trace."""

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
PLAIN_CLASSES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
