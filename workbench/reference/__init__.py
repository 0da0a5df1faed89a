"""The checkpoint as its own users run it: with its own class, its own tokenizer or processor, and its own steps.

If the reference went through the workbench's loader, both sides would drop the same thing and still agree. So this
folder imports nothing else of the package but `core`, and `make lint` checks that. Its modules import PyTorch.
"""
