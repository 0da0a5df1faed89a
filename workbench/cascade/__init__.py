"""A cascade: a tiny model, the student, answers the texts that it is sure of, and the large model answers the rest.

| File | Job |
|---|---|
| `student.py` | The student, and how it learns from the original |
| `gate.py` | Which texts the student may answer |
| `fitting.py` | Both of those, made from the calibration text |
| `graph.py` | One ONNX file that holds both models |
"""
