"""CLIP and SigLIP, which have one tower that embeds pictures and one that embeds texts."""

from pathlib import Path
from typing import Any

from workbench.checkpoints import Original
from workbench.core import Finding, Source
from workbench.inputs import MASK
from workbench.inputs.captions import CaptionedPicture
from workbench.inputs.pictures import PIXELS
from workbench.inputs.reader import add_to_config
from workbench.scoring import Tensor
from workbench.scoring.zero_shot import ZeroShot
from workbench.tasks.head import Cut, Head
from workbench.tasks.pictures import SAMPLE
from workbench.tasks.task import Clients, Task

EMBEDDINGS = ("image_embeds", "text_embeds")


class Towers(Head):
    has_parts = True

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        """Return each row's two embeddings, in the shape (rows, 2, width)."""
        import torch

        return torch.stack([result[name] for name in EMBEDDINGS], dim=1)

    def cuts(self, tensors: list[str]) -> list[Cut]:
        of_picture, of_text = ({name: name} for name in EMBEDDINGS)
        return [
            Cut("picture tower", "vision_model.onnx", {PIXELS: PIXELS}, of_picture),
            Cut("text tower", "text_model.onnx", {"input_ids": "input_ids", MASK: MASK}, of_text),
        ]

    def write_files(self, model: Source, original: Original, files: Path) -> list[Finding]:
        """Keep the two learned numbers that turn a cosine into a logit. CLIP has no bias."""
        weights = original.weights("")
        bias = weights["logit_bias"].item() if "logit_bias" in weights else 0.0
        add_to_config(files, logit_scale=weights["logit_scale"].item(), logit_bias=bias)
        return []


IMAGE_TEXT = Task(
    name="image-text",
    aliases=("zero-shot-image-classification",),
    reader=CaptionedPicture(),
    head=Towers("AutoModel", ("CLIPModel", "SiglipModel"), "embeddings", also_gives=EMBEDDINGS),
    scorer=ZeroShot(),
    sample=SAMPLE,
    clients=Clients("zero-shot-image-classification"),
)
