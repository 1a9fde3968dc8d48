"""The TFLite format, which LiteRT runs."""
