"""The file suffixes of models and images, in lowercase. The window reads them without importing an importer."""

ONNX_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")
PROTOBUF_TEXT_SUFFIXES = (".textproto", ".txtpb", ".prototxt", ".pbtxt")
MODEL_SUFFIXES = {
    "onnx": (".onnx", *ONNX_TEXT_SUFFIXES, *PROTOBUF_TEXT_SUFFIXES),
    "openvino": (".xml", ".bin"),
    "tflite": (".tflite", ".lite"),
}
"""By the name of each format in `importers.registry.FORMATS`."""
IMAGE_FORMATS_BY_SUFFIX = {
    ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".avif": "AVIF", ".bmp": "BMP", ".gif": "GIF",
    ".tif": "TIFF", ".tiff": "TIFF", ".ppm": "PPM", ".pgm": "PPM",
}  # fmt: skip
"""Pillow's name for each format that an input image may have."""
