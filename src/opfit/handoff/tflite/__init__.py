"""A quantized stage as a TFLite model, which carries its scales to the SyNAP toolkit."""
