"""Turns a SetFit folder into a plain sentence-transformers one, whose last dense step is the classifier.

SetFit keeps its classifier in a pickle, and loading a pickle can run any code. So that happens only here, once, and
only for a user who has said that they trust the model.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from workbench.core import Source, WorkbenchError

HEAD = "model_head.pkl"
SETTINGS = "config_setfit.json"
TOLERANCE = 1e-4


def is_setfit(folder: Path) -> bool:
    return (folder / HEAD).exists() or (folder / SETTINGS).exists()


def untrusted(model: Source) -> WorkbenchError:
    return WorkbenchError(
        f"{model.name} is a SetFit classifier, whose head is the pickle {HEAD}. Loading a pickle can run any code. "
        "If you trust the model, give trust=True or --trust, or tick Trust under Advanced. "
        "To export its embedder alone, name the task embeddings."
    )


def convert(model: Source, out: Path) -> None:
    """Write the plain folder to `out`, whole or not at all. It is called in a worker."""
    settings = json.loads((model.folder / SETTINGS).read_bytes()) if (model.folder / SETTINGS).exists() else {}
    head = _unpickle(model)
    weight, bias, multi_label = _as_linear(head, model.name)
    modules = json.loads((model.folder / "modules.json").read_bytes())
    kinds = ["Normalize", "Dense"] if settings.get("normalize_embeddings") else ["Dense"]
    for index, kind in enumerate(kinds, len(modules)):
        path = f"{index}_{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})

    config = json.loads((model.folder / "config.json").read_bytes())
    names = _label_names(head, settings.get("labels"), len(weight), multi_label)
    config |= {"setfit_head": True, "id2label": dict(enumerate(names))}
    config["label2id"] = {name: index for index, name in enumerate(names)}
    config["problem_type"] = "multi_label_classification" if multi_label else "single_label_classification"
    dense = {"in_features": weight.shape[1], "out_features": len(weight), "bias": True}
    dense["activation_function"] = "torch.nn.modules.linear.Identity"

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        folder = Path(scratch, "model")
        shutil.copytree(model.folder, folder, ignore=shutil.ignore_patterns(HEAD, SETTINGS, ".*", "checkpoint-*"))
        dense_folder = folder / modules[-1]["path"]
        dense_folder.mkdir()
        safetensors.numpy.save_file({"linear.weight": weight, "linear.bias": bias}, dense_folder / "model.safetensors")
        (dense_folder / "config.json").write_text(json.dumps(dense, indent=2))
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / "modules.json").write_text(json.dumps(modules, indent=2))
        folder.rename(out)


def _unpickle(model: Source) -> Any:
    try:
        import joblib

        return joblib.load(model.folder / HEAD)
    except ImportError as error:
        raise WorkbenchError(f"{HEAD} needs the library that made it: {error}. Run pip install setfit.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise WorkbenchError(f"{HEAD} of {model.name} cannot be read: {error}. Save the model again.") from None


def _as_linear(head: Any, name: str) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the weight and the bias that give the head's logits, and whether each label is decided by itself."""
    import scipy.special

    refusal = WorkbenchError(f"The head of {name} is a {type(head).__name__}, which is not one linear layer.")
    parts = getattr(head, "estimators_", [head])
    if hasattr(head, "linear"):  # SetFit's own head, in PyTorch
        weight, bias = (x.detach().numpy() / (head.temperature + head.eps) for x in head.linear.parameters())
        multi_label = head.multitarget
    elif all(hasattr(part, "coef_") and hasattr(part, "predict_proba") for part in parts):
        weight = np.concatenate([part.coef_ for part in parts])
        bias = np.concatenate([np.broadcast_to(part.intercept_, len(part.coef_)) for part in parts])
        multi_label = hasattr(head, "estimators_") and getattr(head, "multilabel_", True)
    else:
        raise refusal
    if len(weight) == 1 and not multi_label:  # of two classes, only the second has a logit
        weight = np.concatenate([np.zeros_like(weight), weight])
        bias = np.concatenate([np.zeros_like(bias), bias])

    embeddings = np.random.default_rng(0).normal(size=(16, weight.shape[1])).astype(np.float32) / weight.shape[1] ** 0.5
    logits = embeddings @ weight.T + bias
    ours = scipy.special.expit(logits) if multi_label else scipy.special.softmax(logits, axis=1)
    theirs = _probabilities(head, embeddings)
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, atol=TOLERANCE):
        raise refusal
    return np.ascontiguousarray(weight, np.float32), np.ascontiguousarray(bias, np.float32), multi_label


def _probabilities(head: Any, embeddings: np.ndarray) -> np.ndarray:
    """Return what the head itself gives, as examples by labels."""
    if hasattr(head, "linear"):
        import torch

        return np.asarray(head.predict_proba(torch.tensor(embeddings)).detach())
    found = head.predict_proba(embeddings)
    return np.stack([label[:, 1] for label in found], axis=1) if isinstance(found, list) else found


def _label_names(head: Any, labels: list[str] | None, count: int, multi_label: bool) -> list[str]:
    """Return the names that SetFit answers with: the head's classes, looked up in `labels` if they are numbers."""
    classes = list(range(count)) if multi_label else list(getattr(head, "classes_", range(count)))
    if labels and not isinstance(classes[0], str):
        return [str(labels[int(number)]) for number in classes]
    return [str(name) for name in classes]
