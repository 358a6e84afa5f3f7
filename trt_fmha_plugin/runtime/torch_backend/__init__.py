"""Private. Runs a whole ONNX model in PyTorch, with the real plugin for its plugin nodes.

It stands in for TensorRT. `recording` runs the graph once for the inputs' shapes, which folds all
that depends only on shapes and weights, and leaves a `plan` of steps. `fusion` merges and compiles
those, and `model` replays them as one CUDA graph. `operators/` has the standard operators.
"""
