"""Running the stages layer by layer, in the device's arithmetic."""
