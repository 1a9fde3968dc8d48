"""Times `--precision f16` beside f32 in one run: host arrays in, host arrays out, warm.

    python tests/benchmarks/precision.py MODEL.onnx... [--device D]

Each model needs its MODEL.inputs.npz.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from latency import measure_median_ms

import stridescope


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    for path in arguments.models:
        inputs = dict(np.load(path.with_suffix(".inputs.npz")))
        runs = [partial(stridescope.compile(path, arguments.device, name).run, inputs) for name in ("f32", "f16")]
        # Interleaving exposes both to the same system load.
        f32_ms, f16_ms = np.median([[measure_median_ms(run, 0.2) for run in runs] for _ in range(5)], axis=0)
        print(f"{path.stem:24} f32 {f32_ms:8.2f} ms   f16 {f16_ms:8.2f} ms   {f16_ms / f32_ms:4.2f}x", flush=True)


if __name__ == "__main__":
    main()
