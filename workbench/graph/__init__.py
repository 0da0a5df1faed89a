"""Reading, rewriting and writing ONNX graphs. Nothing here imports torch."""

LAYER = "layer"
"""The metadata key for a node's module path in the original model. Netron shows it."""
