"""The rewrites that make a float graph faster without changing what it computes."""

from collections import Counter

import onnx_ir as ir

from workbench.core import Finding
from workbench.graph.attention import fuse_attention, spell_out_attention
from workbench.graph.edit import tidy
from workbench.graph.first_token import keep_first_token


def tune(model: ir.Model) -> list[Finding]:
    fused, reasons = fuse_attention(model.graph)
    tidy(model)
    narrowed = keep_first_token(model.graph)
    spell_out_attention(model.graph)
    tidy(model)
    sentences = [f"{fused} of {fused + len(reasons)} attention blocks were simplified."] if fused or reasons else []
    sentences += [f"{count} stayed as they were because {reason}." for reason, count in Counter(reasons).items()]
    if narrowed:
        sentences.append("The last layer is computed for the first token only.")
    return [Finding.info("fusion", " ".join(sentences))] if sentences else []
