"""Scenes for a real TensorRT registry. test_registry.py runs each in a process of its own."""

import ctypes
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from trt_fmha_plugin.runtime.library import companion_path, library_path, register

NAMES = ["FmhaAttention", "FmhaPackMask", "FmhaKvAppend", "FmhaBatchedGemm"]
STORED = json.loads(Path(__file__).with_name("serialized_fields.json").read_text())


def import_tensorrt():
    global trt, registry
    import tensorrt_lean_libs  # noqa: F401, I001  (it loads the runtime for the bindings)
    import tensorrt_lean_bindings as trt

    registry = trt.get_plugin_registry()


def registered():
    return sorted(c.name for c in registry.all_creators or () if c.name.startswith("Fmha"))


def create(operator, fields, phase):
    kinds = {int: (np.int32, "INT32"), float: (np.float32, "FLOAT32")}
    collection = []
    for name, value in fields:
        dtype, kind = kinds.get(type(value), (None, "CHAR"))
        data = np.array([value], dtype) if dtype else np.frombuffer(value.encode(), np.int8)
        collection.append((data, trt.PluginField(name, data, getattr(trt.PluginFieldType, kind))))
    fields = trt.PluginFieldCollection([field for _, field in collection])
    return registry.get_creator(operator, "1", "").create_plugin("layer", fields, phase)


def check_plugins():
    assert registered() == sorted(NAMES)
    for stored in STORED:
        creator = registry.get_creator(stored["operator"], "1", "")
        assert {field.name for field in creator.field_names} >= set(stored["fields"])
        for phase in (trt.TensorRTPhase.BUILD, trt.TensorRTPhase.RUNTIME):
            plugin = create(stored["operator"], stored["fields"].items(), phase)
            core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
            assert (core.plugin_name, core.plugin_version, core.plugin_namespace) == (
                stored["operator"],
                "1",
                "",
            )
            build = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD)
            assert build.num_outputs == len(stored["outputs"])
            assert build.format_combination_limit == 100


def load_library():
    import_tensorrt()
    assert registered() == []
    handle = registry.load_library(str(library_path()))
    check_plugins()
    assert registry.load_library(str(library_path())) is None
    check_plugins()
    registry.deregister_library(handle)
    assert registered() == []
    assert registry.load_library(str(library_path())) is not None
    check_plugins()


def register_twice():
    import_tensorrt()
    register(registry)
    register(registry)
    check_plugins()


def companion():
    import_tensorrt()
    ctypes.CDLL(str(companion_path()))
    register(registry)
    check_plugins()


def companion_after_register():
    import_tensorrt()
    register(registry)
    ctypes.CDLL(str(companion_path()))
    check_plugins()


def companion_through_a_link(link):
    import_tensorrt()
    Path(link).symlink_to(companion_path())
    ctypes.CDLL(link)
    check_plugins()


def preloaded():
    import_tensorrt()
    check_plugins()


def refusals():
    import_tensorrt()
    register(registry)
    fields = list(STORED[0]["fields"].items())
    assert create(NAMES[0], fields[:-1], trt.TensorRTPhase.BUILD) is not None
    assert create(NAMES[0], fields[:-1], trt.TensorRTPhase.RUNTIME) is None
    assert create(NAMES[0], [*fields, ("causal", 0)], trt.TensorRTPhase.BUILD) is None
    scaled = [*next(s["fields"] for s in STORED if "v_block" in s["fields"]).items()]
    assert create(NAMES[0], scaled[:-1], trt.TensorRTPhase.BUILD) is not None
    assert create(NAMES[0], scaled[:-1], trt.TensorRTPhase.RUNTIME) is None
    assert create(NAMES[1], [], trt.TensorRTPhase.BUILD) is None


def beside_the_host():
    """Each runtime gets the messages of its own calls, whichever loaded the library last."""
    from trt_fmha_plugin.errors import InputError
    from trt_fmha_plugin.runtime.host import Layer

    import_tensorrt()
    for _ in range(2):
        try:
            Layer(NAMES[1], {"schema": 7}, [])
        except InputError as error:
            print(error)
        register(registry)
        assert create(NAMES[1], [("schema", 8)], trt.TensorRTPhase.BUILD) is None


def hand_built_network():
    """The lean runtime has no builder, so a stand-in takes the plugins."""
    import_tensorrt()
    sys.modules["tensorrt"] = trt
    from trt_fmha_plugin import InputError, add_attention

    def tensor(*shape, dtype=trt.DataType.HALF):
        return SimpleNamespace(shape=trt.Dims(shape), dtype=dtype)

    layers = []

    def add_plugin_v3(inputs, shape_inputs, plugin):
        build = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD)
        outputs = [tensor() for _ in range(build.num_outputs)]
        layer = SimpleNamespace(inputs=inputs, get_output=outputs.__getitem__, outputs=outputs)
        layer.attributes = build.metadata_string
        layers.append(layer)
        return layer

    network = SimpleNamespace(add_plugin_v3=add_plugin_v3)
    q, k, v = tensor(-1, 8, -1, 64), tensor(-1, 2, -1, 64), tensor(-1, 2, -1, 32)
    mask, lengths = (tensor(*[-1] * rank, dtype=trt.DataType.INT32) for rank in (4, 1))
    layer = add_attention(
        network, q, k, v, layout="bhsd", name="first", causal=True, mask=mask, kv_lengths=lengths
    )
    assert (layers[1], layer.name) == (layer, "first")
    assert layers[0].inputs == [mask]
    assert list(map(id, layer.inputs)) == list(map(id, [q, k, v, lengths, *layers[0].outputs]))
    print(layer.attributes)
    for options in ({"layout": "bs(hd)"}, {"casual": True}, {"layout": "bhsd", "softcap": -1}):
        try:
            add_attention(network, q, k, v, **options)
        except InputError as error:
            print(error)
    assert len(layers) == 2


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
