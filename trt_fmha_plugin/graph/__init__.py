"""Private. Reading, writing, editing and analysing ONNX graphs."""
