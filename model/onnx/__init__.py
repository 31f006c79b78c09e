"""Detectors as ONNX files. The graph is a trace of the very code that `detect` runs."""
