"""The passes of `fit`, and the driver that runs and verifies them."""
