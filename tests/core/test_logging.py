"""Messages go to standard error until the application routes them through `logging`."""

import logging
import logging.handlers

import pytest
import torch

import kernship as ks
from kernship.support import log
from kernship.testing.conformance.kernels import add_one

NOTE = "100%s: dimension 0 of x is taken to range from 1 to 8192"


@pytest.fixture
def logger(monkeypatch):
    logger = logging.getLogger("kernship")
    levels = logger.level, logging.root.level
    monkeypatch.setattr(log, "_verbose", None)
    monkeypatch.delenv("KERNSHIP_DEBUG", raising=False)
    monkeypatch.setattr(logger, "handlers", [*logger.handlers])
    monkeypatch.setattr(logging.root, "handlers", [])
    yield logger
    logger.setLevel(levels[0])
    logging.root.setLevel(levels[1])
    logging.disable(logging.NOTSET)


def listen(logger):
    logger.addHandler(handler := logging.handlers.BufferingHandler(10_000))
    return handler.buffer


def capture_with_a_note():
    ks.capture(add_one, (torch.ones(4),), True, "sm_90", name="100%s")


def test_with_no_handler_a_note_is_printed_once(logger, capsys):
    capture_with_a_note()
    assert capsys.readouterr().err.count(f"kernship: {NOTE}\n") == 1


@pytest.mark.parametrize("name", ["kernship", None])
def test_a_handler_takes_the_messages_from_standard_error(logger, capsys, name):
    records = listen(logging.getLogger(name))
    capture_with_a_note()
    warnings = [r for r in records if r.levelno == logging.WARNING]
    assert [(r.name, r.getMessage()) for r in warnings] == [("kernship", NOTE)]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "silence",
    [
        lambda: logging.getLogger("kernship").setLevel(logging.ERROR),
        lambda: logging.basicConfig(level=logging.ERROR),
        lambda: (ks.set_verbose(), logging.disable()),
    ],
)
def test_the_usual_ways_silence_notes(logger, capsys, silence):
    silence()
    capture_with_a_note()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("how", ["level", "set_verbose"])
def test_details_come_only_when_asked_for(logger, how):
    records = listen(logger)
    log.detail("hidden")
    logger.setLevel(logging.DEBUG) if how == "level" else ks.set_verbose()
    log.detail("shown")
    assert [(r.levelname, r.getMessage(), r.pathname) for r in records] == [
        ("DEBUG", "shown", __file__)
    ]
