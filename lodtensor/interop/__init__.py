"""Paddle, ONNX, PyTorch, Arrow and our own files. Every foreign layout and gate order ends here."""
