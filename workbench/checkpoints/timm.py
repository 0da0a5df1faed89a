"""Reads timm's ResNets as transformers' own, which compute the same. So neither timm nor torchvision is needed."""

from typing import Any

from workbench.core import WorkbenchError
from workbench.read_input import TIMM_CROP

DEPTHS = {
    "resnet18": [2, 2, 2, 2], "resnet34": [3, 4, 6, 3], "resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}  # fmt: skip
PROCESSOR = "timm_processor"
"""The key of a converted config that holds the settings of its image processor."""


def _weight_names() -> dict[str, str]:
    in_block = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for layer in range(3):
        in_block[f"conv{layer + 1}"] = f"layer.{layer}.convolution"
        in_block[f"bn{layer + 1}"] = f"layer.{layer}.normalization"
    names = {
        r"^conv1\.": "resnet.embedder.embedder.convolution.",
        r"^bn1\.": "resnet.embedder.embedder.normalization.",
        r"^fc\.": "classifier.1.",
    }
    for stage in range(4):
        for old, new in in_block.items():
            names[rf"^layer{stage + 1}\.(\d+)\.{old}\."] = rf"resnet.encoder.stages.{stage}.layers.\1.{new}."
    return names


RENAMED = _weight_names()
"""For each pattern of timm's weight names, what transformers calls them."""


def as_transformers(config: dict[str, Any]) -> dict[str, Any]:
    """Return transformers' config for a timm checkpoint's."""
    from PIL.Image import Resampling

    name = config["architecture"]
    pictures = config["pretrained_cfg"]
    plain = not config.get("model_args") and config.get("global_pool", "avg") == "avg"
    if name not in DEPTHS or not plain or pictures.get("crop_mode", "center") != "center":
        raise WorkbenchError(
            f"Of timm's models, the plain {', '.join(DEPTHS)} are taken by name, and this is a {name}. "
            "Load it with timm.create_model(), and give it as a module with example_inputs and data."
        )
    basic = name in ("resnet18", "resnet34")
    side = pictures["input_size"][-1]
    labels = config.get("label_names") or [f"LABEL_{index}" for index in range(config["num_classes"])]
    shortest = int(side / pictures.get("crop_pct", 0.875))
    resample = Resampling[pictures.get("interpolation", "bilinear").upper()].value
    return {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification" if labels else "ResNetModel"],
        "num_channels": pictures["input_size"][0],
        "depths": DEPTHS[name],
        "layer_type": "basic" if basic else "bottleneck",
        "hidden_sizes": [64, 128, 256, 512] if basic else [256, 512, 1024, 2048],
        "id2label": dict(enumerate(labels)),
        TIMM_CROP: {"shortest": shortest, "side": side, "resample": resample},
        PROCESSOR: {
            "image_processor_type": "BitImageProcessor",
            "size": {"shortest_edge": shortest},
            "crop_size": {"height": side, "width": side},
            "resample": resample,
            "image_mean": pictures["mean"],
            "image_std": pictures["std"],
        },
    }
