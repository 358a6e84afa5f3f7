"""Builds TensorRT engines from ONNX files, through Polygraphy."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import ModelProto
from polygraphy.backend import trt as polygraphy_trt
from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays, StrPath, atomic_write, check_output
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.foreign import foreign_remark
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.onnx_io import load_model, model_files, save_model
from trt_fmha_plugin.graph.signature import (
    Shapes,
    ShapesLike,
    format_shapes,
    list_feeds,
    parse_shapes,
)
from trt_fmha_plugin.graph.unpadded import Unpadded, read_unpadded
from trt_fmha_plugin.progress import Progress as Progress
from trt_fmha_plugin.runtime import cuda, gpu
from trt_fmha_plugin.runtime.calibration import Calibration
from trt_fmha_plugin.runtime.conversion import convert_precision, precision_notes
from trt_fmha_plugin.runtime.engine_api import (
    ParseError,
    explained,
    require_plugin_layers,
    tensorrt,
    uses_rtx,
)
from trt_fmha_plugin.runtime.engine_profile import Profile, make_profile, with_total_lengths
from trt_fmha_plugin.runtime.engine_run import ENGINE_SUFFIXES
from trt_fmha_plugin.runtime.library import library_path, register
from trt_fmha_plugin.runtime.paged import PagedInterface, model_interface
from trt_fmha_plugin.runtime.paged_profiles import paged_profiles

# TensorRT-RTX builds without a GPU if it is told which one to build for.
_RTX_DEFAULT_TARGET = (8, 9)
# Among the metadata of a model that was converted for a build.
_CONVERTED = "trt_fmha_plugin.converted"


@dataclass(frozen=True)
class EngineBuild:
    """A checked request for an engine. Making one needs neither TensorRT nor a GPU."""

    source: Path
    output: Path
    profile: Profile
    has_plugin: bool
    timing_cache: Path | None
    embed_plugin: bool
    tf32: bool
    # What the user should know about the model's precision, and its speed on this GPU.
    notes: tuple[str, ...] = ()
    # A paged model has a second profile, for steps with one new token in each sequence.
    decode_profile: Profile | None = None
    paged: PagedInterface | None = None
    # Names the operators that TensorRT lacks. Only its parser knows if a plugin supplies them.
    refusal: str | None = None
    unpadded: Unpadded | None = None

    @property
    def profiles(self) -> list[Profile]:
        return [self.profile, *filter(None, [self.decode_profile])]

    @property
    def trtexec(self) -> str:
        """The trtexec command that builds the same engine."""
        words = [f"--onnx={self.source}", f"--saveEngine={self.output}", "--stronglyTyped"]
        if self.has_plugin:
            words.append(f"--dynamicPlugins={library_path()}")
            if self.embed_plugin:
                words.append(f"--setPluginsToSerialize={library_path()}")
        for index, profile in enumerate(self.profiles):
            if self.decode_profile:
                words.append(f"--profile={index}")
            for point in ("min", "opt", "max"):
                if shapes := getattr(profile, point):
                    words.append(f"--{point}Shapes={format_shapes(shapes)}")
        if self.timing_cache:
            words.append(f"--timingCacheFile={self.timing_cache}")
        if not self.tf32:
            words.append("--noTF32")
        return shlex.join(["trtexec", *words, "--skipInference"])

    def run(self, progress: Progress | None = None, feed: Arrays | None = None) -> list[str]:
        """Builds and writes the engine, and returns TensorRT's warnings.

        An input whose values set shapes is fixed to its values in `feed`.
        """
        trt = tensorrt()
        if self.has_plugin:
            require_plugin_layers()
            gpu.require_kernels()
        elif not uses_rtx():
            gpu.require_driver()  # TensorRT times its kernels on the GPU.
        with explained(f"build {self.source}") as warnings:
            # Strong typing keeps the Casts around the plugin, and is all that TensorRT 11 has.
            builder, network = polygraphy_trt.create_network(strongly_typed=True)
            if self.has_plugin:
                register()
                if self.embed_plugin:
                    builder.get_plugin_registry().load_library(str(library_path()))
            parser = _parse(trt, network, self.source, self.refusal)
            if interface := self.paged or self.unpadded:
                network.name = interface.engine_name
            monitor = progress and _monitor(trt, progress)
            config = self._config(monitor, _shape_values(network, feed or {}))(builder, network)
            if self.has_plugin and self.embed_plugin:
                config.plugins_to_serialize = [str(library_path())]
            engine = polygraphy_trt.engine_bytes_from_network(
                (builder, network, parser), config, self.timing_cache and str(self.timing_cache)
            )
        with atomic_write(self.output) as file:
            file.write(engine)
        return warnings

    def _config(self, monitor: Any, values: Shapes) -> Any:
        profiles = [polygraphy_trt.Profile() for _ in self.profiles]
        for profile, own in zip(profiles, self.profiles, strict=True):
            for name, shape in own.opt.items():
                profile.add(name, own.min[name], shape, own.max[name])
            for name, numbers in values.items():
                profile.add(name, numbers, numbers, numbers)
        cache = self.timing_cache
        options = {
            "profiles": profiles,
            "load_timing_cache": str(cache) if cache and cache.exists() else None,
            "progress_monitor": monitor,
        }
        if uses_rtx():
            targets = None if cuda.gpu_available() else [_RTX_DEFAULT_TARGET]
            return CreateConfigRTX(compute_capabilities=targets, **options)
        return polygraphy_trt.CreateConfig(tf32=self.tf32, **options)


def plan_build(
    source: StrPath,
    output: StrPath,
    *,
    min_shapes: ShapesLike | None = None,
    opt_shapes: ShapesLike | None = None,
    max_shapes: ShapesLike | None = None,
    timing_cache: StrPath | None = None,
    embed_plugin: bool = False,
    tf32: bool = True,
    precision: str | None = None,
    calibration: Calibration | None = None,
    half_cache: bool = False,
) -> EngineBuild:
    """Checks the arguments of `build_engine`, completes the profile, and converts the model."""
    if precision is None and (half_cache or calibration is not None):
        option = "a 16-bit cache" if half_cache else "calibration"
        raise InputError(f"{option} is part of a conversion: choose the precision fp16 or bf16 too")
    model, source = load_model(source), Path(source)
    feeds = [] if calibration is None else list_feeds(calibration)
    sources = [*model_files(model, source), *(x for x in feeds if isinstance(x, str | os.PathLike))]
    output = check_output(output, *sources)
    cache = None if timing_cache is None else check_output(timing_cache, *sources)
    if cache and cache.resolve() == output.resolve():
        raise InputError(f"{output} is both the engine and the timing cache: choose two names")
    paged, decode = model_interface(model), None
    # With a shape for each input and no range, the engine is for just those shapes.
    is_fixed = (
        paged
        and opt_shapes
        and not (min_shapes or max_shapes)
        and len(parse_shapes(opt_shapes, paged.inputs)) == len(paged.inputs)
    )
    if paged and not is_fixed:
        profile, decode = paged_profiles(paged, min_shapes, opt_shapes, max_shapes)
    else:
        inputs = traced_inputs(model)
        profile = make_profile(inputs, min_shapes, opt_shapes, max_shapes)
        profile = with_total_lengths(profile, model, inputs)
    has_plugin = any(map(protos.is_plugin, protos.all_nodes(model)))
    if precision is not None:
        half = check_output(output.with_name(f"{output.name}.onnx"), *sources)
        # For an engine named "model", this is likely the user's own export.
        if output.suffix not in ENGINE_SUFFIXES and half.exists() and not _is_converted(half):
            raise InputError(
                f"the converted model would replace {half}: name the engine {output.name}.engine"
            )
        model = convert_precision(
            model,
            source.parent,
            precision,
            calibration=None if calibration is None else feeds,
            half_cache=half_cache,
        )
        _save_converted(model, precision, source.parent, half)
        source = half
    notes = precision_notes(model, precision, half_cache) if precision or has_plugin else ()
    if has_plugin:
        notes += gpu.speed_notes()
    refusal = foreign_remark(model)
    return EngineBuild(
        source,
        output,
        profile,
        has_plugin,
        cache,
        embed_plugin,
        tf32,
        notes,
        decode,
        paged,
        refusal,
        read_unpadded(model),
    )


def build_engine(
    source: StrPath,
    output: StrPath,
    *,
    min_shapes: ShapesLike | None = None,
    opt_shapes: ShapesLike | None = None,
    max_shapes: ShapesLike | None = None,
    timing_cache: StrPath | None = None,
    embed_plugin: bool = False,
    tf32: bool = True,
    precision: str | None = None,
    calibration: Calibration | None = None,
    half_cache: bool = False,
    progress: Progress | None = None,
) -> EngineBuild:
    """Builds a strongly typed engine from the ONNX file `source`, and writes it to `output`.

    Shapes are in trtexec's syntax, or mappings; those left out are suggested. `timing_cache` is
    read if it exists, and updated. With `embed_plugin`, the engine carries the plugin library.
    With the `precision` "fp16" or "bf16", the model is converted into ``<output>.onnx``, which is
    built. Nodes whose values near the type's limits on the `calibration` inputs then stay FP32, and
    with `half_cache` the past and present tensors become 16-bit inputs and outputs.
    """
    build = plan_build(
        source,
        output,
        min_shapes=min_shapes,
        opt_shapes=opt_shapes,
        max_shapes=max_shapes,
        timing_cache=timing_cache,
        embed_plugin=embed_plugin,
        tf32=tf32,
        precision=precision,
        calibration=calibration,
        half_cache=half_cache,
    )
    build.run(progress)
    return build


def build_for(
    feed: Arrays, source: StrPath, output: Path, progress: Progress | None = None, **options: Any
) -> Path:
    """Builds an engine for just these inputs. Engines in one folder share a timing cache."""
    shapes = {name: array.shape for name, array in feed.items()}
    cache = output.with_name("timing.cache")
    plan_build(source, output, opt_shapes=shapes, timing_cache=cache, **options).run(progress, feed)
    return output


def _save_converted(model: ModelProto, precision: str, folder: Path, output: Path) -> None:
    marks = [entry for entry in model.metadata_props if entry.key == _CONVERTED]
    (marks[0] if marks else model.metadata_props.add(key=_CONVERTED)).value = precision
    save_model(model, output, source_dir=folder)


def _is_converted(path: Path) -> bool:
    try:
        return any(entry.key == _CONVERTED for entry in load_model(path).metadata_props)
    except InputError:
        return False


def _shape_values(network: Any, feed: Arrays) -> Shapes:
    """A profile bounds the values of such inputs, which Polygraphy would fix to 1."""
    return {
        tensor.name: tuple(feed[tensor.name].ravel().tolist())
        for tensor in map(network.get_input, range(network.num_inputs))
        if tensor.name in feed and tensor.is_shape_tensor
    }


def _parse(trt: Any, network: Any, source: Path, refusal: str | None) -> Any:
    """Returns the parser, which owns the weights until the build ends."""
    logger = polygraphy_trt.get_trt_logger()
    trt.init_libnvinfer_plugins(logger, "")
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(os.fsencode(source)):
        raise ParseError(parser, refusal)
    return parser


def _monitor(trt: Any, progress: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps
            progress(phase, 0, steps)

        def step_complete(self, phase: str, step: int) -> bool:
            try:
                progress(phase, step + 1, self.steps[phase])
            except KeyboardInterrupt:
                return False  # An exception cannot cross TensorRT; this cancels the build.
            return True

        def phase_finish(self, phase: str) -> None:
            progress(phase, self.steps[phase], self.steps[phase])

    return Monitor()
