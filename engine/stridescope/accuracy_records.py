"""The result of an accuracy analysis, as plain data. Its keys are part of the stored formats.

Tensors and nodes have the reference's names. A ratio in dB is clamped to ±`MAX_SQNR_DB`, so that it is valid JSON.
"""

from typing import Literal, TypedDict

MAX_SQNR_DB = 200.0
"""The SQNR of identical tensors. Its negative is that of a tensor with NaN or infinity where the reference has none."""

FindingKind = Literal["clipping", "coarse-scale", "outlier-channels", "scale-mismatch", "overflow", "underflow"]


class ErrorMetrics(TypedDict):
    sqnr_db: float
    cosine: float
    max_abs_error: float


class OutputError(ErrorMetrics):
    name: str
    is_scored: bool
    """Whether `output_sqnr_db` covers it. Integer outputs are scored only if the model has no float output."""


class Histogram(TypedDict):
    """Element counts in equal bins from `low` to `high`. A large tensor is sampled at a fixed stride."""

    low: float
    high: float
    reference: list[int]
    candidate: list[int]


class ChannelRanges(TypedDict):
    """The reference's range in each group of `group_size` consecutive channels."""

    axis: int
    count: int
    group_size: int
    low: list[float]
    high: list[float]
    outliers: list[int]
    """The indices of the channels whose magnitude is far above the median, largest first."""
    outlier_count: int
    max_to_median: float | None
    """The largest channel magnitude divided by the median one. None if the median is 0."""


class QuantizerRecord(TypedDict):
    """A quantizer, with statistics from applying it to the reference's values."""

    name: str
    dtype: str
    granularity: Literal["tensor", "channel", "block"]
    is_dynamic: bool
    """If so, the parameters are those of the sample with the widest range."""
    scale: float
    """The largest scale."""
    min_scale: float
    zero_point: float | None
    """None if it differs between channels or blocks."""
    range_low: float
    range_high: float
    level_count: int
    levels_used: int
    clipped_share: float
    clipping_noise_share: float
    """The share of the quantizer's noise that is due to clipping. The rest is due to rounding."""
    sqnr_db: float
    channels: ChannelRanges | None


class HalfRecord(TypedDict):
    """How the reference's values fit f16."""

    headroom: float | None
    """65504 divided by the largest magnitude. Below 1, the tensor overflows. None if all values are 0."""
    overflow_share: float
    flushed_share: float
    """The share of the nonzero values that round to 0."""
    subnormal_share: float
    """The share of the nonzero values that lose mantissa bits, including the flushed ones."""


class TensorError(ErrorMetrics):
    """A tensor or a weight. The inherited metrics are accumulated: both models ran from their inputs."""

    name: str
    candidate_name: str
    shape: list[int]
    node: str
    """The name of the layer that produces the tensor, or that reads the weight."""
    op: str
    node_ids: list[str]
    """The ids, in the reference's import stage, of the nodes that compute it from other matched tensors."""
    candidate_node_ids: list[str]
    is_recomputed: bool
    """Whether a plan fuses the tensor away, so that it was computed from the tensors that the plan stores."""
    local: ErrorMetrics | None
    """The error of the candidate's layer alone, on the reference's inputs. None if the layer is the reference's."""
    minimum: float
    maximum: float
    gain: float
    """The least-squares factor from the reference's values to the candidate's."""
    histogram: Histogram
    quantizer: QuantizerRecord | None
    f16: HalfRecord | None


class AccuracyFinding(TypedDict):
    kind: FindingKind
    tensor: str
    node: str
    sqnr_db: float
    cause: str


class LayerSensitivity(TypedDict):
    node: str
    op: str
    node_id: str
    sqnr_gain_db: float
    tensors: list[str]
    """The names of the layer's entries in `tensors`."""


class ModelCost(TypedDict):
    sqnr_db: float
    saturated_sqnr_db: float | None
    """With ONNX Runtime's default int8 kernels, if those saturate on this CPU. `sqnr_db` is then with exact ones."""
    bytes: int
    latency_ms: float


class FixRecord(TypedDict):
    """A mixed-precision model."""

    path: str | None
    """None if no file was written."""
    reachable_sqnr_db: float
    """With every layer in float."""
    sqnr_db: float
    """With `float_nodes` in float, in the analysis."""
    float_nodes: list[str]
    layer_count: int
    nodes_to_exclude: list[str]
    op_block_list: list[str]
    confirmed_on: str | None
    """The engine that measured `before` and `after`."""
    before: ModelCost | None
    after: ModelCost | None


class RuntimeNode(TypedDict):
    """A node of another engine's plan for the candidate."""

    name: str
    """That of its first source node."""
    op: str
    dtype: str | None
    time_us: float | None
    node_ids: list[str]
    """The ids of its source nodes, in the candidate's import stage."""
    reason: str


class RuntimePrecision(TypedDict):
    """What keeps a quantized model from running faster on another engine."""

    engine: str
    reference_latency_ms: float | None
    """None if the reference runs on another engine."""
    candidate_latency_ms: float | None
    kernel_time_us: float
    integer_time_us: float
    unfused_quantizers: list[RuntimeNode]
    float_layers: list[RuntimeNode]


class ComparedModel(TypedDict):
    name: str
    engine: str
    device: str
    precision: str


class AccuracyReport(TypedDict):
    reference: ComparedModel
    candidate: ComparedModel
    subject: Literal["reference", "candidate"]
    """The model whose document or layout report holds this record."""
    sample_count: int
    has_random_inputs: bool
    notices: list[str]
    output_sqnr_db: float
    """The lowest among the scored outputs."""
    outputs: list[OutputError]
    tensors: list[TensorError]
    """In the candidate's execution order."""
    weights: list[TensorError]
    """Those that differ."""
    findings: list[AccuracyFinding]
    """In ascending order of SQNR."""
    sensitivity: list[LayerSensitivity] | None
    """In descending order of gain."""
    min_sqnr_db: float | None
    passed: bool | None
    """Whether the written model or, if none was requested, the candidate reaches `min_sqnr_db`."""
    fix: FixRecord | None
    runtime: RuntimePrecision | None
