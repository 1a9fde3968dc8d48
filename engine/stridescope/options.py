"""The user's choices: how a model is compiled, and where its inputs come from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from stridescope.errors import InputError
from stridescope.input_sources import ImageInput, TextInput
from stridescope.overrides import OVERRIDE_KINDS, Override

POLICIES = ("best", "openvino", "openvino-onednn", "copy")
PRECISIONS = ("f32", "f16", "bf16")
OWN_ENGINE = "opencl"
OPTIMIZATION_LEVELS = ("disabled", "basic", "extended", "all")
MAX_THREAD_COUNT = 1024


class EngineFeatures(NamedTuple):
    title: str
    precisions: tuple[str, ...]
    override_kinds: tuple[str, ...]
    has_optimization_levels: bool = False


ENGINE_FEATURES = {
    OWN_ENGINE: EngineFeatures("Stridescope", ("f32", "f16"), tuple(OVERRIDE_KINDS)),
    "onnxruntime": EngineFeatures("ONNX Runtime", ("f32",), ("no-fusion",), has_optimization_levels=True),
    "openvino": EngineFeatures("OpenVINO", PRECISIONS, ("no-fusion",)),
}
ENGINES = tuple(ENGINE_FEATURES)


class DeviceLike(Protocol):
    """A `runtime.device.Device`, which this layer cannot import."""

    @property
    def id(self) -> str: ...


@dataclass(frozen=True)
class Options:
    device: str | DeviceLike | None = None
    """An id from `stridescope devices`, "cpu", "gpu", "reference", or part of a name. None selects the best device.

    A device object, such as one with different tuning, is valid only within one process."""
    precision: str = "f32"
    policy: str = "best"
    disabled_passes: tuple[str, ...] = ()
    overrides: tuple[Override, ...] = ()
    kernels: tuple[tuple[str, str], ...] = ()
    """Pairs of a node name and the OpenCL source that replaces the node's generated kernel."""
    engine: str = OWN_ENGINE
    optimization_level: str = "all"
    """ONNX Runtime's graph optimization level."""
    thread_count: int | None = None
    """The number of CPU threads of another engine. None leaves it to the engine."""

    def __post_init__(self) -> None:
        for parameter, value, choices in (
            ("engine", self.engine, ENGINES),
            ("policy", self.policy, POLICIES),
            ("precision", self.precision, PRECISIONS),
            ("optimization level", self.optimization_level, OPTIMIZATION_LEVELS),
        ):
            if value not in choices:
                raise InputError(f"unknown {parameter} {value!r}; choose from {', '.join(choices)}")
        if self.thread_count is not None and not 1 <= self.thread_count <= MAX_THREAD_COUNT:
            raise InputError(f"the thread count must be from 1 to {MAX_THREAD_COUNT}, not {self.thread_count}")
        features = ENGINE_FEATURES[self.engine]
        for setting, is_unsupported in (
            (f"the precision {self.precision!r}", self.precision not in features.precisions),
            (f"the policy {self.policy!r}", self.policy != "best" and self.engine != OWN_ENGINE),
            ("edited kernels", self.kernels and self.engine != OWN_ENGINE),
            ("an optimization level", self.optimization_level != "all" and not features.has_optimization_levels),
            ("a thread count", self.thread_count is not None and self.engine == OWN_ENGINE),
            *(
                (f"the override {override.kind!r}", override.kind not in features.override_kinds)
                for override in self.overrides
            ),
        ):
            if is_unsupported:
                raise InputError(f"the engine {self.engine} does not support {setting}")

    def disable_passes(self, names: Iterable[str]) -> "Options":
        return replace(self, disabled_passes=tuple(dict.fromkeys((*self.disabled_passes, *names))))

    def with_engine(self, engine: str) -> "Options":
        """Return the defaults of another engine, since devices, passes and node ids do not carry over."""
        return self if engine == self.engine else Options(engine=engine)


def create_own_engine_error(feature: str, options: Options) -> InputError:
    title = ENGINE_FEATURES[options.engine].title
    return InputError(f"{feature} needs Stridescope's own engine, {OWN_ENGINE}; {title} does not expose that")


@dataclass(frozen=True)
class InputSpec:
    """The source of a run's inputs. Those that it does not supply are random, with a fixed seed."""

    file: str | None = None
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    images: tuple[ImageInput, ...] = ()
    text: TextInput | None = None

    def list_files(self, model_path: str | None) -> list[str]:
        """Return the files that the inputs of the model at `model_path` are read from."""
        tokenizer_path = self.text.find_tokenizer(model_path) if self.text else None
        return [path for path in (self.file, tokenizer_path, *(image.path for image in self.images)) if path]
