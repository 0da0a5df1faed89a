"""The tasks on pictures: a class for each, or an embedding."""

from typing import Any

from workbench.core import Fault
from workbench.inputs.pictures import Picture
from workbench.scoring import Tensor
from workbench.scoring.pictures import PictureClasses, PictureEmbeddings
from workbench.tasks.classification import Classifier
from workbench.tasks.head import Head
from workbench.tasks.task import Clients, Sample, Task

SAMPLE = Sample("pictures-evaluation", "pictures-calibration", frozenset({"no model's label"}))
SAFE_SPARSITY = {"structured": 0.05, "magnitude": 0.2, "block": 0.05}


class PictureEmbedder(Head):
    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        """Return what the model pools itself, or else its first token."""
        pooled = result.get("pooler_output")
        if pooled is not None:
            return pooled.flatten(1)
        if "last_hidden_state" not in result:
            message = f"This backbone gives only {', '.join(result)}, and no embedding of the whole picture."
            raise Fault("unsupported-op", message, "Give it as a module with example_inputs.")
        return result["last_hidden_state"][:, 0]


IMAGE_CLASSIFICATION = Task(
    name="image-classification",
    reader=Picture(),
    head=Classifier("AutoModelForImageClassification", ("ForImageClassification", "ForImageClassificationWithTeacher")),
    scorer=PictureClasses(),
    prunes_evenly=True,
    sample=SAMPLE,
    safe_sparsity=SAFE_SPARSITY,
    clients=Clients(
        "image-classification", optimum=("ImageClassification", "image-classification", "picture"), javascript="picture"
    ),
)
IMAGE_EMBEDDINGS = Task(
    name="image-embeddings",
    aliases=("image-feature-extraction",),
    reader=Picture(),
    head=PictureEmbedder("AutoModel", ("Model", "Backbone"), "pooler_output", also_gives=("last_hidden_state",)),
    scorer=PictureEmbeddings(),
    sample=SAMPLE,
    safe_sparsity=SAFE_SPARSITY,
    clients=Clients("image-feature-extraction", optimum=("FeatureExtraction", "image-feature-extraction", "picture")),
)
