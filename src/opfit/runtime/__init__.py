"""Running graphs and stage files in onnxruntime."""
