"""Make ONNX models fit edge accelerators, and prove the result."""
