"""Conversion of an `Ensemble` to one ONNX graph. It needs the extra `onnx`, which `runtime` never imports."""
