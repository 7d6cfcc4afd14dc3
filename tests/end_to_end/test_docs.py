"""The manual's snippets run, its links lead somewhere, and the messages that it quotes exist."""

import os
import re
import shlex
import sys
import types
from pathlib import Path

import liger_kernel.transformers.functional
import onnxruntime
import pytest
import snippets
import torch
import transformer_block
import triton
import triton.language as tl
from snippets import PAGES, any_gpu, blocks
from support import ROOT, output_of

import kernship as ks
from kernship import cli
from kernship.testing.conformance.kernels import affine

# How many Python blocks of each page a test runs. Those of languages run in their environments.
RUN = {"README.md": 1} | {
    f"docs/{page}.md": count
    for page, count in {
        "adding-kernels": 1,
        "cuda": 2,
        "jit": 1,
        "kernels": 1,
        "operators": 1,
        "serving": 2,
        "tensorrt": 2,
        **{f"languages/{name}": 1 for name in ("cute", "cutile", "tilelang", "tirx")},
    }.items()
}


def test_no_python_block_is_without_a_test():
    assert {page: n for page in PAGES if (n := len(blocks(page, "python")))} == RUN


def test_the_readme_and_serving(tmp_path, capsys):
    with any_gpu():
        readme = snippets.run("README.md", tmp_path)
        assert readme["y"].shape == (3, 37, 128)
        assert capsys.readouterr().out
        x, weight = readme["x"], torch.ones(128, device="cuda")
        op = ks.capture(lambda x, weight, eps: affine(x, 2.0, eps), (x, weight, 1e-6))
        op.save(tmp_path / "rmsnorm.ksop")
        served = snippets.run("docs/serving.md", tmp_path, x=x, weight=weight)
        torch.testing.assert_close(served["y"], 2 * x + 1e-6)
        session = snippets.run("docs/serving.md", tmp_path, 1, onnxruntime=onnxruntime)["session"]
        expected = served["compiled"](x).cpu().numpy()
        torch.testing.assert_close(
            session.run(None, {"x": x.cpu().numpy()})[0], expected, atol=1e-2, rtol=1e-2
        )


def test_tensorrt_on_its_stand_in(tmp_path, tensorrt):
    model, (x,), shapes = transformer_block.build()
    with any_gpu():
        model, x = model.cuda(), x.cuda()
        found = snippets.run("docs/tensorrt.md", tmp_path, model=model, x=x, shapes=shapes)
        torch.testing.assert_close(found["compiled"](x), found["y"], atol=1e-4, rtol=1e-4)
        # No ONNX Runtime here has the provider, so only the arguments are looked at.
        runtime = types.SimpleNamespace(InferenceSession=lambda *arguments: arguments)
        given = {"onnxruntime": runtime, "options": onnxruntime.SessionOptions(), "path": "m.onnx"}
        provider = snippets.run("docs/tensorrt.md", tmp_path, 1, **given)["provider"]
    assert Path(provider["trt_extra_plugin_lib_paths"]).is_file()


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def test_jit(tmp_path, device):
    given = {"triton": triton, "add_kernel": add_kernel, "liger_kernel": liger_kernel}
    found, x = snippets.run("docs/jit.md", tmp_path, **given), torch.randn(3, 64, device=device)
    torch.testing.assert_close(found["add"](x, x), 2 * x)
    expected = torch.nn.functional.rms_norm(x, (64,), x[0], 1e-6)
    torch.testing.assert_close(found["rms_norm"](x, x[0].clone(), 1e-6), expected)


def test_operators(tmp_path, device):
    found, x = snippets.run("docs/operators.md", tmp_path), torch.randn(3, 64, device=device)
    expected = torch.nn.functional.rms_norm(x, (64,), 1 + x[0], 1e-6)
    torch.testing.assert_close(found["rms_norm"](x, x[0].clone(), 1e-6), expected)


def test_cuda(tmp_path, driver):
    op = snippets.run("docs/cuda.md", tmp_path)["op"]
    _, (seen,) = driver.of(driver.learn(op), torch.ones(257), 1.0)
    assert (seen.grid, seen.words[3]) == ((2, 1, 1), 257)
    source = "template <class T, int N> __global__ void scale(const T* x, T* y, int n) {}"
    scale, cases = (
        ks.cuda(source, "scale"),
        compile(blocks("docs/cuda.md", "python")[1], "", "exec"),
    )

    def wrapper(x, y):
        exec(cases, {"ks": ks, "scale": scale, "grid": 1, "x": x, "y": y, "n": x.shape[0]})

    op = driver.learn(ks.capture(wrapper, (torch.ones(8), torch.ones(8)), True))
    entries = [driver.of(op, torch.ones(n), torch.ones(n))[1][0].entry for n in (16, 17)]
    assert ["Li8E" in entry for entry in entries] == [True, False]


def test_kernels(tmp_path, driver, monkeypatch):
    monkeypatch.setattr(
        ks.emulation, "register_opaque", lambda image, _: ks.emulation.register(image, id)
    )
    given = {"x": torch.ones(2, 64), "weight": torch.ones(64), "logits": torch.ones(2, 100)}
    found = snippets.run("docs/kernels.md", tmp_path, **given)
    assert [found[name].shape for name in ("y", "values", "indices")] == [(2, 64), (2, 50), (2, 50)]


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in text.splitlines()]


@pytest.mark.parametrize("page", ["adding-kernels", "exporting", "serving"])
def test_commands(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (private := tmp_path / "private/activation").mkdir(parents=True)
    (private / "doubled.py").write_text(blocks("docs/adding-kernels.md", "python")[0])
    environment, printed = dict(os.environ), []
    for program, *words in commands(f"docs/{page}.md"):
        if program == "export":
            environment.update([words[0].split("=")])
        # The suite has a test of its own, and the others ask about the GPU.
        elif program == "kernship" and not {"conformance", "doctor", "bench"} & {*words}:
            command = [sys.executable, "-m", "kernship", *words]
            printed.append(output_of(*command, cwd=tmp_path, env=environment))
    assert printed and all(printed)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for words in commands(page):
        if "kernship" in words:
            cli._parser().parse_args(words[words.index("kernship") + 1 :])
    prose = re.sub(r"```.*?```|`[^`]*`", "x", PAGES[page].read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / (file or PAGES[page].name)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
        assert not anchor or anchor in slugs, f"{target.name}#{anchor}"


def test_the_quoted_messages_exist():
    files = [*ROOT.glob("src/**/*.[ch]pp"), *ROOT.glob("python/**/*.py")]
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))
    rows = re.findall(r"^\| (`.*?) \|", PAGES["docs/errors.md"].read_text(), re.M)
    quoted = [text for row in rows for text in re.findall("`(.*?)`", row)]
    assert len(quoted) > 20
    assert [text for text in quoted if text not in source] == []
