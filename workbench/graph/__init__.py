"""Reading, rewriting and writing ONNX graphs. Nothing here imports torch."""
