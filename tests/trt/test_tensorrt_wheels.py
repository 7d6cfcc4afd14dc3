"""What NVIDIA's own wheels can confirm without a GPU.

Each runs in a process of its own, since they are all TensorRT and may abort.
"""

import dataclasses
import json
import subprocess
import sys
import textwrap

import onnx
import pytest
import torch
import transformer_block
from support import ROWS, dim
from tensorrt_host import bindings, native, standin
from test_tensorrt_plugin import Masked, op_text

import kernship as ks
from kernship.serving import bundle
from kernship.testing.conformance.kernels import add_one, affine

with_10 = pytest.mark.skipif(native.release().series != "10", reason="the wheel is of 10.16")


def run(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_stand_in_has_the_signatures_of_the_real_bindings(tmp_path):
    version, docs = bindings.describe(bindings.installed(), tmp_path)
    assert [*bindings.differences(standin.module(version), docs)] == []

    class Runtime:
        def deserialize_cuda_engine(self, path): ...
        def load(self): ...

    assert len([*bindings.differences(Runtime, docs, "Runtime.")]) == 2


@with_10
def test_the_lean_runtime_loads_the_library_and_creates_both_plugins(emulated, tmp_path):
    (tmp_path / "op").write_bytes(op_text(add_one, torch.ones(4)))
    script = """
        import sys
        import tensorrt_lean_bindings as trt

        registry, text = trt.get_plugin_registry(), open(sys.argv[2], "rb").read()
        assert registry.load_library(sys.argv[1]) is not None
        assert registry.load_library(sys.argv[1]) is None
        assert sum(c.plugin_namespace == "kernship" for c in registry.all_creators) == 18

        def fields(text):
            field = trt.PluginField("op", text, trt.PluginFieldType.CHAR)
            return trt.PluginFieldCollection([field])

        creator = registry.get_creator("Op", "1", "kernship")
        assert [field.name for field in creator.field_names] == ["op", "aliased"]
        plugin = creator.create_plugin("layer", fields(text), trt.TensorRTPhase.BUILD)
        core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
        build = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD)
        assert (core.plugin_name, build.num_outputs) == ("Op", 2)
        print(build.metadata_string)

        creator = registry.get_creator("Op", "1-v2", "kernship")
        plugin = creator.create_plugin("layer", fields(text))
        again = creator.deserialize_plugin("layer", plugin.serialize())
        assert (again.plugin_type, again.num_outputs, bytes(again.serialize())) == ("Op", 2, text)
        cut = text[:-40]  # a field only borrows its data
        assert creator.create_plugin("layer", fields(cut)) is None
    """
    printed = run(script, native.built()[1].plugin, tmp_path / "op")
    assert "kernship affine_kernel(float32[4]) -> (float32[4])" in printed
    assert "the op is truncated" in printed


@with_10
def test_opening_the_autoload_library_registers_the_plugin():
    script = """
        import ctypes, sys
        import tensorrt_lean_bindings as trt

        assert trt.get_plugin_registry().get_creator("Op8", "1", "kernship") is None
        ctypes.CDLL(sys.argv[1])
        assert trt.get_plugin_registry().get_creator("Op8", "1", "kernship").name == "Op8"
    """
    autoload = native.built()[1].autoload
    run(script, autoload)
    alone = run("import ctypes, sys; ctypes.CDLL(sys.argv[1])", autoload)
    assert "for TensorRT 10, which is not loaded" in alone


def cut_out_kernship_nodes(compiled, symbols):
    """What a node reads becomes an output of the graph, and what it writes an input."""
    model, manifest = bundle.read(compiled.onnx_path)
    graph, known = model.graph, {v.name: v for v in (*model.graph.value_info, *model.graph.output)}
    ours = [node for node in graph.node if node.domain]
    written = [name for node in ours for name in node.output[:-1]]
    computed = {name for node in graph.node if not node.domain for name in node.output}
    read = {name for node in ours for name in node.input} | {v.name for v in graph.output}
    for node in ours:
        graph.node.remove(node)
    del graph.output[:]
    graph.output.extend(known[name] for name in sorted(read & computed))
    graph.input.extend(known[name] for name in written)
    for name in written:
        dims = [d.dim_param or str(d.dim_value) for d in known[name].type.tensor_type.shape.dim]
        if not all(map(str.isdigit, dims)):
            manifest.ranges[name] = [[eval(d, dict(point)) for d in dims] for point in symbols]
    model.metadata_props[0].value = json.dumps(dataclasses.asdict(manifest))
    onnx.save(model, compiled.onnx_path)
    return compiled.onnx_path


def test_a_real_builder_takes_everything_around_the_nodes(emulated, tensorrt, tmp_path):
    """TensorRT for RTX builds without a GPU, but cannot add our plugin as a layer."""

    def export(name, model, inputs, shapes, *symbols):
        compiled = ks.compile(model, inputs, name, ["tensorrt"], dynamic_shapes=shapes)
        return cut_out_kernship_nodes(compiled, symbols)

    def scaled(x, scale, count):
        return affine(x.tanh(), scale, count)[:count].tanh()

    block, inputs, _ = transformer_block.build()
    masks, rows = (torch.arange(40).byte(), torch.rand(40) > 0.3), (1, 40, 64)
    paths = [
        export("block", block, inputs, ({0: dim("b", 4)},), *({"b": b} for b in (1, 2, 4))),
        export("masked", Masked(), masks, ROWS * 2, *({"rows": n} for n in rows)),
        export("scaled", scaled, (torch.ones(8), 0.5, 3), (None, None, dim("count", 8))),
    ]
    script = """
        import pathlib, sys, types
        import tensorrt_rtx_bindings as trt, torch
        import kernship as ks
        from kernship.tensorrt import builder, plugin, recipe

        class Builder(trt.Builder):
            def create_builder_config(self):
                config = super().create_builder_config()
                config.num_compute_capabilities = 1
                config.set_compute_capability(trt.ComputeCapability.SM80, 0)
                return config

        trt.Builder, trt.__version__, trt.emulated = Builder, "11.4.0", True
        sys.modules["tensorrt"] = trt
        plugin.existing = lambda _: plugin.Libraries(sys.argv[1], None)
        ks.set_verbose()
        with ks.emulate():
            for path in map(pathlib.Path, sys.argv[2:]):
                made = recipe.EngineRecipe(path, torch.device("cpu"))
                builder.build(made, path.parent).rename(path.with_suffix(".rtx"))
    """
    printed = run(script, native.built()[1].plugin, *paths)
    assert all(path.with_suffix(".rtx").stat().st_size > 1000 for path in paths)
    assert "Building engine: 1 of" in printed
    assert (tmp_path / "cache/tensorrt/trt11.4.0-the-emulated-GPU-sm_90.timings").exists()
