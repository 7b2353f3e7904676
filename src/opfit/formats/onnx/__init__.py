"""Importing ONNX files as graphs, and exporting graphs as ONNX files."""
