"""What later stages need to know of a pairing."""

from workbench.core import Record


class Link(Record):
    """A pair of tensors by their names, as it is kept for later stages."""

    ours: str
    theirs: str
    our_shape: tuple[int, ...]
    their_shape: tuple[int, ...]
    our_type: str
