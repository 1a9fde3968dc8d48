"""Prints each TFLite model's error against LiteRT, and the permutes and reorders of its plan that copy.

python tests/benchmarks/tflite_models.py --image PHOTO.jpg MODEL.tflite...
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import stridescope
from stridescope.backends.litert.runner import run_interpreter
from stridescope.importers import load_graph


def create_input(input_type, image_path):
    """Return the image for an RGB input, and otherwise random values. Floats are between 0 and 1."""
    shape = [size if isinstance(size, int) else 1 for size in input_type.shape]
    if len(shape) == 4 and shape[3] == 3:
        pixels = np.asarray(Image.open(image_path).convert("RGB").resize(shape[2:0:-1]))[None]
    else:
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return {"i8": (pixels ^ 128).view(np.int8), "u8": pixels}.get(input_type.dtype, (pixels / 255).astype(np.float32))


def compute_error(actual, expected):
    """Return the largest difference: in levels for integers, and relative to the largest magnitude for floats."""
    difference = np.abs(actual.astype(np.float64) - expected).max()
    return difference / np.abs(expected).max() if expected.dtype.kind == "f" else difference


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--image", required=True)
    parser.add_argument("--resolver", default="BUILTIN", help="a member of LiteRT's OpResolverType")
    arguments = parser.parse_args()
    for path in arguments.models:
        inputs = {name: create_input(type, arguments.image) for name, type in load_graph(path).input_types.items()}
        model = stridescope.compile(path)
        outputs = model.run(inputs)
        if model.missing_outputs:
            print(f"{path.stem}: {len(outputs)} outputs; {next(iter(model.missing_outputs.values()))}")
            continue
        expected = run_interpreter(str(path), inputs, arguments.resolver)
        error = max(compute_error(outputs[name], value) for name, value in expected.items())
        nodes = model.report(inputs, run=False)["nodes"]
        copy_count = sum(node["copies"] for node in nodes if node["op"] in ("Permute", "Reorder"))
        print(f"{path.stem}: error {error:.2g}, {copy_count} copying permutes and reorders", flush=True)


if __name__ == "__main__":
    main()
