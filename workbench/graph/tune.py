"""The rewrites that make a float graph faster without changing what it computes."""

from collections import Counter

import onnx_ir as ir

from workbench.core import Finding
from workbench.graph.attention import fuse_attention, spell_out_attention
from workbench.graph.edit import is_constant, source, tidy
from workbench.graph.first_token import keep_first_token


def tune(model: ir.Model) -> list[Finding]:
    fused, reasons = fuse_attention(model.graph)
    tidy(model)
    narrowed = keep_first_token(model.graph)
    spell_out_attention(model.graph)
    keep_normalisation_apart(model.graph)
    tidy(model)
    if not (fused or reasons or narrowed):
        return []
    message = f"{fused} of {fused + len(reasons)} attention blocks were simplified."
    message += "".join(f" {count} stayed as they were because {reason}." for reason, count in Counter(reasons).items())
    message += " The last layer is computed for the first token only." if narrowed else ""
    return [Finding.info("fusion", message)]


def keep_normalisation_apart(graph: ir.Graph) -> None:
    """Write the Add before a LayerNormalization as Sum, which computes the same. The runtime would otherwise fuse the
    two into SkipLayerNormalization, which takes twice as long as they do."""
    for node in [node for node in graph if node.op_type == "LayerNormalization"]:
        if (add := source(node.inputs[0], "Add")) and not any(map(is_constant, add.inputs)):
            add.op_type = "Sum"
