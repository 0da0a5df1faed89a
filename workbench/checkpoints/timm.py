"""Reads timm's ResNets as transformers' own, which compute the same. So neither timm nor torchvision is needed."""

from typing import Any

from workbench.core import WorkbenchError
from workbench.read_input import TIMM_CROP

DEPTHS = {
    "resnet18": [2, 2, 2, 2], "resnet34": [3, 4, 6, 3], "resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}  # fmt: skip
RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
"""The number by which Pillow knows each way of resizing."""
PROCESSOR = "timm_processor"
"""The key of a converted config that holds the settings of its image processor."""
_PARTS = {"conv": "convolution", "bn": "normalization"}
_STAGES = {rf"^layer{stage + 1}\.(\d+)": rf"resnet.encoder.stages.{stage}.layers.\1" for stage in range(4)}
_IN_BLOCK = {f"{old}{at + 1}": f"layer.{at}.{new}" for old, new in _PARTS.items() for at in range(3)}
_IN_BLOCK |= {f"downsample.{at}": f"shortcut.{new}" for at, new in enumerate(_PARTS.values())}
RENAMED = {rf"{old}\.{a}\.": f"{new}.{b}." for old, new in _STAGES.items() for a, b in _IN_BLOCK.items()}
RENAMED |= {rf"^{old}1\.": f"resnet.embedder.embedder.{new}." for old, new in _PARTS.items()}
RENAMED |= {r"^fc\.": "classifier.1."}
"""For each pattern of timm's weight names, what transformers calls them."""


def as_transformers(config: dict[str, Any]) -> dict[str, Any]:
    """Return transformers' config for a timm checkpoint's."""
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
    resample = RESAMPLING[pictures.get("interpolation", "bilinear")]
    return {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification" if labels else "ResNetModel"],
        "num_channels": pictures["input_size"][0],
        "depths": DEPTHS[name],
        "layer_type": "basic" if basic else "bottleneck",
        "hidden_sizes": [width * (1 if basic else 4) for width in (64, 128, 256, 512)],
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
