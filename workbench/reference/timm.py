"""timm's plain ResNets, computed straight from their stored tensors. timm itself would need torchvision."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch.nn import functional


def pixels(picture: Image.Image, settings: dict[str, Any]) -> np.ndarray:
    """Return a picture as timm's evaluation transform gives it, with the shape (1, channels, side, side)."""
    side = settings["input_size"][-1]
    shortest = int(side / settings.get("crop_pct", 0.875))
    size = [int(shortest * length / min(picture.size)) for length in picture.size]
    resample = Image.Resampling[settings.get("interpolation", "bilinear").upper()]
    resized = np.asarray(picture.resize((size[0], size[1]), resample)) / 255  # (height, width, channels)
    left, top = (round((length - side) / 2) for length in size)
    normalised = (resized[top : top + side, left : left + side] - settings["mean"]) / settings["std"]
    return normalised.transpose(2, 0, 1)[None].astype(np.float32)


class ResNet(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        if (folder / "model.safetensors").exists():
            stored = safetensors.torch.load_file(folder / "model.safetensors")
        else:
            stored = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        self.weights = {name: tensor.float() for name, tensor in stored.items()}

    def forward(self, pixel_values: torch.Tensor, return_dict: bool = True) -> dict[str, torch.Tensor]:
        x = self._convolve(pixel_values, "conv1", "bn1", stride=2).relu()
        x = functional.max_pool2d(x, 3, stride=2, padding=1)
        for stage in range(1, 5):
            count = sum(name.startswith(f"layer{stage}.") and name.endswith("conv1.weight") for name in self.weights)
            for index in range(count):
                x = self._block(x, f"layer{stage}.{index}", stride=2 if stage > 1 and index == 0 else 1)
        outputs = {"last_hidden_state": x, "pooler_output": x.mean((2, 3))}
        if "fc.weight" in self.weights:
            outputs["logits"] = outputs["pooler_output"] @ self.weights["fc.weight"].T + self.weights["fc.bias"]
        return outputs

    def _block(self, x: torch.Tensor, name: str, stride: int) -> torch.Tensor:
        """A basic block has two convolutions and strides in the first. A bottleneck has three, and in the second."""
        strides = (1, stride, 1) if f"{name}.conv3.weight" in self.weights else (stride, 1)
        y = x
        for number, step in enumerate(strides, 1):
            y = self._convolve(y.relu() if number > 1 else y, f"{name}.conv{number}", f"{name}.bn{number}", step)
        if f"{name}.downsample.0.weight" in self.weights:
            x = self._convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return (x + y).relu()

    def _convolve(self, x: torch.Tensor, convolution: str, norm: str, stride: int) -> torch.Tensor:
        weight = self.weights[f"{convolution}.weight"]
        y = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        mean, variance, gain, shift = (self.weights[f"{norm}.{name}"] for name in names)
        return functional.batch_norm(y, mean, variance, gain, shift)
