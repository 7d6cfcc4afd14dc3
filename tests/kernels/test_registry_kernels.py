"""Every built-in kernel, as the registry finds it."""

import re
import zlib

import pytest
import torch
from simulator import simulate

import kernship.kernels
from kernship.testing.library import building, checking, registry

FOUND = registry.discover([registry.BUILT_IN])
CASES = [case for kernel in FOUND.kernels.values() for case in kernel.cases()]
BUILT = [c for c in CASES if c.config is c.kernel.module.CONFIGS[0] or c.config.get("ci") is True]
HOPPER = [kernel for kernel in FOUND.kernels.values() if kernel.source.file.parent.name == "hopper"]
SIMULATED = [c for c in CASES if (c in BUILT or c.kernel in HOPPER) and not c.config.get("large")]


def name_of(case):
    return f"{case.kernel.name}-{case.label}"


def test_every_module_loads():
    assert [*map(str, FOUND.problems)] == []
    assert sorted(FOUND.kernels) == dir(kernship.kernels)


@pytest.mark.parametrize("kernel", FOUND.kernels.values(), ids=FOUND.kernels)
def test_its_place_follows_from_its_name_and_category(kernel):
    place = kernel.source.file.relative_to(registry.BUILT_IN)
    assert (place.parts[0], place.stem) == (kernel.meta["category"], kernel.name)
    assert callable(getattr(kernship.kernels, kernel.name))


@pytest.mark.parametrize("case", BUILT, ids=name_of)
def test_it_builds(case):
    archs = [f"sm_{major}0" for major in (8, 9) if case.kernel.runs_on(major)]
    archs = archs or [f"sm_{case.kernel.meta['compute_capability']}0"]
    ops = building.build(case, archs)
    assert {binary["arch"] for op in ops for binary in op.summary()["binaries"]} == set(archs)
    if case.kernel in HOPPER:
        sass = "".join(op.source("sass") for op in ops)
        functions = re.split(r"^\.text\.", sass, flags=re.M)[1:]
        assert functions
        for function in functions:
            assert_unhindered(function)
            assert_waits_first(function)


def assert_waits_first(sass):
    """A compiler may lift a read-only load over the wait for the previous launch."""
    prologue, wait, _ = sass.partition("ACQBULK")
    early = wait and re.search(r"\b(LDG|STG|ATOMG|REDG|UTMALDG|UTMASTG|UBLKCP)\b.*", prologue)
    assert not early, sass[:200]


def assert_unhindered(sass):
    """ptxas only warns where it spills, or waits after every product, and either halves a speed."""
    assert not re.search(r"\b(LDL|STL)\b", sass), "registers spill"
    products = re.findall(r"[HQ]GMMA.*", sass)
    assert len(products) < 2 or not all("gsb0" in line for line in products), sass[:200]


@pytest.mark.parametrize("case", SIMULATED, ids=name_of)
def test_it_agrees_with_its_reference_in_the_simulator(case):
    with simulate(seed=zlib.crc32(name_of(case).encode())):
        checking.check(case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_it_agrees_with_its_reference(case):
    if not case.kernel.runs_on(torch.cuda.get_device_capability()[0]):
        pytest.skip("needs a later GPU")
    try:
        checking.check(case)
    finally:
        torch.cuda.empty_cache()
