"""What work costs on a device. Whether the device takes it is another question: see `targets`."""
