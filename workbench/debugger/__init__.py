"""The debugger: it runs a suspect graph, the subject, beside its original, and finds where and why they part.

`pairing.py` finds the tensors that both graphs compute, and so cuts both into layers. `effects.py` swaps those layers
between the graphs to separate cause from effect, and `blame.py` says what is wrong with each. `grafting.py` makes
such a swap for good. `reduction.py` is for faults of the runtime. Nothing here imports torch.
"""
