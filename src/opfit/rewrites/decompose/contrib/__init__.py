"""onnxruntime's own operators, as standard ones."""
