"""What a checkpoint's own files say: its config, and the steps that sentence-transformers or timm add to it."""

from workbench.checkpoints.config import POOLING, Config, read_config, saved_config
from workbench.checkpoints.files import ModelFiles, Original
