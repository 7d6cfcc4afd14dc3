"""The kernel harness, in a process that started CUDA for something else."""

import torch

from kernship.testing.library.tasks import Performer, Settings, Task


def test_a_task_that_has_no_gpu_asks_nothing_of_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for module in (torch.cuda, torch.cuda.memory):
        monkeypatch.setattr(module, "is_initialized", lambda: True)
    monkeypatch.setattr(Performer, "_data", lambda *_: {})
    assert Performer(Settings()).perform(Task("build")).status == "passed"
    monkeypatch.setattr(Performer, "_data", lambda *_: 1 / 0)
    assert not Performer(Settings()).perform(Task("build")).fatal
