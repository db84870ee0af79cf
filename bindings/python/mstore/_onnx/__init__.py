"""What `mstore.onnx` is made of."""
