"""The files that a user's own script saves from ONNX Runtime."""

from pathlib import Path

import numpy as np

from support import import_onnxruntime


def save_onnxruntime_run(model_path, directory, sizes=(2, 2, 2)):
    """Run once for each of `sizes`, which every dynamic dim takes, and return the optimized model and the profile."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.enable_profiling, options.profile_file_prefix = True, str(directory / "profile")
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    session = onnxruntime.InferenceSession(str(model_path), options)
    for size in sizes:
        shapes = {
            entry.name: [dim if isinstance(dim, int) else size for dim in entry.shape] for entry in session.get_inputs()
        }
        session.run(None, {name: np.ones(shape, np.float32) for name, shape in shapes.items()})
    return directory / "optimized.onnx", Path(session.end_profiling())
