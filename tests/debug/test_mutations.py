"""`verify` identifies every injected fault that exceeds rounding error. Run with `-s` to print detection rates."""

from collections import Counter

import pytest

from debug.mutations import MODELS, MUTATIONS, run_mutants, save_model
from stridescope.codegen.registry import KERNELS
from support import get_device


def is_within_rounding(mutant):
    """1.0003 is less than one unit in the last place of f16."""
    return mutant.dtype == "f16" and mutant.mutation == "scaled by 1.0003"


def print_detection_table(mutants):
    injected = Counter((mutant.mutation, mutant.dtype == "f16") for mutant in mutants)
    detected = Counter((mutant.mutation, mutant.dtype == "f16") for mutant in mutants if mutant.is_detected)
    print(f"\n{detected.total()} of {injected.total()} detected; by mutation, in other dtypes and in f16:")
    for name in MUTATIONS:
        print(name, *(f"{detected[name, is_f16]} of {injected[name, is_f16]}" for is_f16 in (False, True)), sep=" | ")


@pytest.mark.parametrize(("name", "precision"), [("attention", "f16"), ("quantizer", "f32")])
def test_mutants_are_detected_on_the_reference_device(tmp_path, name, precision):
    mutants = run_mutants(save_model(tmp_path, name), "reference", precision)
    assert {mutant.mutation for mutant in mutants} == set(MUTATIONS)
    assert [mutant for mutant in mutants if not (mutant.is_detected or is_within_rounding(mutant))] == []


@pytest.mark.slow
def test_mutants_of_every_kernel_family_are_detected(tmp_path):
    paths = {name: save_model(tmp_path, name) for name in MODELS}
    runs = [(path, "cpu", False) for path in paths.values()]
    runs += [(paths[name], "gpu", False) for name in ("convolutions", "attention", "integers", "tables")]
    runs += [(paths[name], "cpu", True) for name in ("convolutions", "quantizer", "integers", "tables")]
    mutants = [
        mutant
        for path, kind, with_naive_kernels in runs
        for precision in ("f32", "f16")
        for mutant in run_mutants(path, get_device(kind), precision, with_naive_kernels)
    ]
    print_detection_table(mutants)
    assert [mutant for mutant in mutants if not (mutant.is_detected or is_within_rounding(mutant))] == []
    portable_kernels = {kernel.name for kernel in KERNELS if "matrix_units" not in kernel.name}
    if not get_device("cpu").target.is_limited_to_avx2:
        portable_kernels.remove("conv_integer_winograd_cpu")
    assert portable_kernels - {mutant.kernel for mutant in mutants} == set()
