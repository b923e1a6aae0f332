"""Files, logging, seeds and devices. Importing this package does not load PyTorch."""
