"""Encodings, and QuantizeLinear and DequantizeLinear pairs in and out."""
