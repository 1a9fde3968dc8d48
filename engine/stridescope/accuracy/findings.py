"""Names the cause of each tensor's loss, from the statistics of its quantizer or of its f16 storage."""

import math
from collections.abc import Iterator

from stridescope.accuracy_records import AccuracyFinding, FindingKind, HalfRecord, QuantizerRecord, TensorError

_DB_PER_BIT = 20 * math.log10(2)
_HEALTHY_LOSS_DB = 15
"""A range that just covers normally distributed values stays within this of the ideal 6 dB per bit."""
_HEAVY_TAIL_LOSS_DB = 24
_MIN_RANGE_USE = 0.25
_MAX_GAIN_ERROR = 0.1
_MIN_F16_HEADROOM = 2
_HEALTHY_F16_SQNR_DB = 55


def list_findings(tensors: list[TensorError], weights: list[TensorError]) -> list[AccuracyFinding]:
    findings = [
        AccuracyFinding(kind=kind, tensor=tensor["name"], node=tensor["node"], sqnr_db=sqnr_db, cause=cause)
        for records in (tensors, weights)
        for tensor in records
        for kind, sqnr_db, cause in _find_causes(tensor, is_weight=records is weights)
    ]
    return sorted(findings, key=lambda finding: finding["sqnr_db"])


def _find_causes(tensor: TensorError, is_weight: bool) -> Iterator[tuple[FindingKind, float, str]]:
    if quantizer := tensor["quantizer"]:
        is_unexplained = is_weight and tensor["sqnr_db"] < quantizer["sqnr_db"] - _DB_PER_BIT / 2
        if is_unexplained and abs(tensor["gain"] - 1) > _MAX_GAIN_ERROR:
            cause = f"The stored weights are {tensor['gain']:.3g} times the reference's: the scale does not match them."
            yield "scale-mismatch", tensor["sqnr_db"], cause
        elif finding := _explain_quantizer(tensor, quantizer):
            yield finding[0], quantizer["sqnr_db"], finding[1]
    if half := tensor["f16"]:
        sqnr_db = (tensor["local"] or tensor)["sqnr_db"]
        if finding := _explain_half(tensor, half, sqnr_db):
            yield finding[0], sqnr_db, finding[1]


def _explain_quantizer(tensor: TensorError, quantizer: QuantizerRecord) -> tuple[FindingKind, str] | None:
    loss_db = _DB_PER_BIT * math.log2(quantizer["level_count"]) - quantizer["sqnr_db"]
    if loss_db < _HEALTHY_LOSS_DB:
        return None
    value_range = f"[{tensor['minimum']:.3g}, {tensor['maximum']:.3g}]"
    quantizer_range = f"[{quantizer['range_low']:.3g}, {quantizer['range_high']:.3g}]"
    if quantizer["clipping_noise_share"] > 0.5:
        return "clipping", (
            f"{100 * quantizer['clipped_share']:.3g}% of the values are clipped, which causes"
            f" {quantizer['clipping_noise_share']:.0%} of the noise: they span {value_range},"
            f" and the quantizer {quantizer_range}."
        )
    value_width = max(tensor["maximum"], 0) - min(tensor["minimum"], 0)
    if value_width < _MIN_RANGE_USE * (quantizer["range_high"] - quantizer["range_low"]):
        return "coarse-scale", (
            f"The scale {quantizer['scale']:.3g} is too coarse: the values span {value_range} of {quantizer_range},"
            f" and use {quantizer['levels_used']} of {quantizer['level_count']} levels."
        )
    channels = quantizer["channels"]
    if quantizer["granularity"] == "tensor" and channels and channels["outliers"]:
        indices = ", ".join(map(str, channels["outliers"][:4])) + (", …" if channels["outlier_count"] > 4 else "")
        return "outlier-channels", (
            f"Outliers in {channels['outlier_count']} of {channels['count']} channels ({indices}) set the per-tensor"
            f" scale: they reach {channels['max_to_median']:.3g} times the median channel's magnitude."
        )
    if loss_db > _HEAVY_TAIL_LOSS_DB:
        return "coarse-scale", (
            f"The scale {quantizer['scale']:.3g} is too coarse for most values: a few large ones set the range,"
            f" {quantizer_range}."
        )
    return None


def _explain_half(tensor: TensorError, half: HalfRecord, sqnr_db: float) -> tuple[FindingKind, str] | None:
    magnitude = max(-tensor["minimum"], tensor["maximum"])
    if half["overflow_share"]:
        share = 100 * half["overflow_share"]
        return "overflow", f"{share:.3g}% of the values exceed 65504, the limit of f16; the largest is {magnitude:.3g}."
    if half["headroom"] and half["headroom"] < _MIN_F16_HEADROOM:
        return "overflow", f"The values reach {magnitude:.5g}, so slightly larger inputs would exceed 65504 in f16."
    if half["subnormal_share"] > 0.5 and sqnr_db < _HEALTHY_F16_SQNR_DB and magnitude < 2**-10:
        return "underflow", (
            f"The values reach only {magnitude:.3g}: in f16, {half['flushed_share']:.0%} are flushed to 0,"
            f" and {half['subnormal_share']:.0%} are below the smallest normal number."
        )
    return None
