"""Finding headers and building the plugin. Downloads go to a server that the test starts."""

import functools
import http.server
import json
import re
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from tensorrt_host import native, standin

import kernship as ks
from kernship.cli import main
from kernship.tensorrt import headers, plugin
from kernship.tensorrt.release import Release


@pytest.fixture(autouse=True)
def _bare_machine(tmp_path, monkeypatch):
    native.include_dir()
    for name in ("TENSORRT_INCLUDE_DIR", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(headers, "SYSTEM_FOLDERS", [str(tmp_path / "system")])
    monkeypatch.setattr(plugin, "_INSTALLED", tmp_path / "lib")


def install(monkeypatch, release):
    monkeypatch.setitem(sys.modules, "tensorrt", standin.module(f"{release}.0"))


def dummy_headers(folder, major, minor):
    folder.mkdir(parents=True)
    (folder / "NvInferVersion.h").write_text(
        f"#define NV_TENSORRT_MAJOR {major}\n#define NV_TENSORRT_MINOR {minor}\n"
    )
    (folder / "NvInferRuntime.h").write_text('#include "NvOther.h"\n')
    (folder / "NvOther.h").write_text('#include "NvInferVersion.h"\n#error these are dummies\n')
    return folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Yields the folder that it serves, and the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("KERNSHIP_HEADER_URL", f"http://127.0.0.1:{running.server_port}/")
        monkeypatch.delenv("KERNSHIP_FETCH_HEADERS")
        yield tmp_path / "site" / "release", asked
        running.shutdown()


def doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    return {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}


def test_the_first_use_downloads_and_builds_once(server, monkeypatch, capsys):
    (site, asked), release = server, native.release()
    shutil.copytree(native.include_dir(), site / str(release) / "include")
    install(monkeypatch, Release(release.major, release.minor + 1))
    assert "headers that it downloads" in doctor(capsys)["trt plugin"]["detail"]
    assert not asked
    path = ks.library_path("tensorrt")
    assert asked[0].startswith(f"/release/{release.major}.{release.minor + 1}/")
    assert f"/release/{release}/include/NvInferImpl.h" in asked
    assert len(asked) == len(set(asked))

    def readelf(*options):
        return subprocess.run(["readelf", *options, path], capture_output=True, text=True).stdout

    needed = set(re.findall(r"Shared library: \[([\w+-]+)", readelf("-d")))
    assert (
        {"libc"} <= needed <= {"libc", "libm", "libdl", "libstdc++", "libgcc_s", "ld-linux-x86-64"}
    )
    entry = "getCreators" if release.major >= 10 else "getPluginCreators"
    exported = set(re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", readelf("--dyn-syms", "-W")))
    assert exported == {entry, "setLoggerFinder", "ks_tensorrt_take_error"}

    asked.clear()
    monkeypatch.setenv("KERNSHIP_CCBIN", "/no/compiler")
    install(monkeypatch, release)
    assert ks.library_path("tensorrt") == path
    assert ks.library_path("tensorrt-autoload") == path.replace(".so", "_autoload.so")
    assert not asked


def test_the_order_of_the_search(server, tmp_path, monkeypatch):
    runtime = Release(10, 8)
    monkeypatch.setenv("KERNEL_LENS_HEADER_CACHE", str(tmp_path / "kept"))
    dummy_headers(tmp_path / "kept" / "10.1", 10, 1)
    (dummy_headers(tmp_path / "kept" / "10.4", 10, 4) / "NvInferRuntime.h").unlink()
    assert headers.find(runtime) is None
    dummy_headers(server[0] / "10.8" / "include", 10, 8)
    assert headers.download(runtime) == headers.find(runtime) == tmp_path / "kept" / "10.8"
    assert (tmp_path / "kept" / "10.8" / "NvOther.h").exists()
    assert dummy_headers(tmp_path / "system", 10, 5) == headers.find(runtime)
    monkeypatch.setenv("TENSORRT_INCLUDE_DIR", str(dummy_headers(tmp_path / "mine", 10, 9)))
    assert headers.find(runtime) == tmp_path / "mine"


def test_a_bad_download_leaves_nothing(server, tmp_path):
    site, asked = server
    with pytest.raises(ks.Error, match=r"has no headers for TensorRT 10\.4"):
        headers.download(Release(10, 4))
    assert [path.split("/")[2] for path in asked] == ["10.4", "10.3"]
    dummy_headers(site / "11.0" / "include", 10, 4)
    with pytest.raises(ks.Error, match=r"is not the headers of TensorRT 11\.0"):
        headers.download(Release(11, 0))
    (dummy_headers(site / "8.6" / "include", 8, 6) / "NvOther.h").unlink()
    with pytest.raises(ks.Error, match=r"cannot download .*NvOther\.h: HTTP Error 404"):
        headers.download(Release(8, 6))
    assert not [*(tmp_path / "cache").rglob("*.h")]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"TENSORRT_INCLUDE_DIR": "system"},
            r"headers of TensorRT 8\.6, and the installed .* 11\.1",
        ),
        ({"TENSORRT_INCLUDE_DIR": "gone"}, r"which lacks NvInferRuntime\.h"),
        ({"KERNSHIP_FETCH_HEADERS": "0"}, r"system has those of 8\.6\. KERNSHIP_FETCH_HEADERS"),
        ({"KERNSHIP_CCBIN": "system"}, "KERNSHIP_CCBIN is system, which is not a compiler"),
        ({"CXX": "gone"}, "CXX is gone, which is not a compiler"),
        ({"PATH": "gone"}, r"needs a C\+\+20 compiler"),
    ],
)
def test_what_is_missing_is_named_before_any_work(
    server, tmp_path, monkeypatch, capsys, settings, cause
):
    install(monkeypatch, "11.1")
    dummy_headers(tmp_path / "system", 8, 6)
    monkeypatch.chdir(tmp_path)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ks.Error, match=cause):
        ks.compile(lambda _: pytest.fail("work began"), (torch.ones(1),), backends=["tensorrt"])
    finding = doctor(capsys)["trt plugin"]
    assert not finding["ok"]
    assert re.search(cause, finding["detail"])
    assert not server[1]


def test_without_bindings_the_headers_decide_and_a_failed_build_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNSHIP_CCBIN", shutil.which("g++"))
    dummy_headers(tmp_path / "system", 10, 0)
    assert plugin.release().series == "10.0"
    with pytest.raises(ks.Error, match=r"(?s)cannot build the plugin .* these are dummies"):
        ks.library_path("tensorrt")
    assert not [*(tmp_path / "cache").rglob("*.so")]


def test_a_missing_or_broken_tensorrt(tmp_path, monkeypatch, capsys):
    assert "TensorRT is not installed" in doctor(capsys)["tensorrt"]["detail"]
    assert main(["conformance", "--backend", "tensorrt"]) == 2
    assert "TensorRT is not installed" in capsys.readouterr().err
    (tmp_path / "tensorrt.py").write_text("import tensorrt_libs")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ks.Error, match=r"fails to load: .*tensorrt_libs"):
        ks.library_path("tensorrt")
