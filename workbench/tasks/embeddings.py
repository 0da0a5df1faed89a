"""Encoders with no head of their own: a vector for each text, or the hidden states as they are."""

from pathlib import Path
from typing import Any

from workbench.checkpoints import POOLING, Config, Original, read_config
from workbench.checkpoints.config import gives_scores, has_setfit_head
from workbench.core import Finding, Source
from workbench.inputs.documents import TextsApart
from workbench.inputs.text import AnyTokens
from workbench.scoring import Tensor
from workbench.scoring.closeness import TokenMatch
from workbench.scoring.embeddings import Embeddings
from workbench.tasks.head import Head
from workbench.tasks.task import Clients, Sample, Task

EMBEDDING = "sentence_embedding"
OPTIMUM = ("FeatureExtraction", "feature-extraction", '"A text"')


class Pooled(Head):
    """The steps of a sentence-transformers folder turn the hidden states into one vector."""

    follows_steps = True

    def steps(self, config: Config) -> list[Config]:
        mean = {"word_embedding_dimension": config.get("hidden_size") or config.get("dim") or config.get("d_model")}
        return config.get(POOLING) or [{"kind": "Transformer"}, {"kind": "Pooling", "pooling_mode": "mean", **mean}]

    def adapt(self, model: Any, folder: Path) -> None:
        from workbench.checkpoints.pooling import Pooling

        if not hasattr(model, "pooling"):
            steps = self.steps(read_config(folder))
            setattr(model.config, POOLING, steps)  # so that a pruned copy has it too
            model.pooling = Pooling(steps, folder)

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        return model.pooling(result["last_hidden_state"], inputs["attention_mask"])


class PooledLogits(Pooled):
    """The last of the steps is a dense one that gives the logits."""

    def recognises(self, config: Config) -> bool:
        return self.suits(config)


class Embedder(Pooled):
    def recognises(self, config: Config) -> bool:
        return any(step["kind"] == "Pooling" for step in config.get(POOLING, ()))

    def suits(self, config: Config) -> bool:
        return not gives_scores(config) and not has_setfit_head(config)

    def write_files(self, model: Source, original: Original, files: Path) -> list[Finding]:
        super().write_files(model, original, files)
        if self.recognises(read_config(model.folder)):
            return []
        return [Finding.info("data", "The checkpoint states no pooling, so the embedding is the mean of its tokens.")]


class HiddenStates(Head):
    def recognises(self, config: Config) -> bool:
        names = config.get("architectures") or ["Model"]
        return any(name.endswith(("Model", "ForPreTraining")) for name in names)


EMBEDDINGS = Task(
    name="embeddings",
    aliases=("embedding", "sentence-similarity", "sentence-embeddings", "sentence-transformers"),
    reader=TextsApart(),
    head=Embedder("AutoModel", output=EMBEDDING, also_gives=("last_hidden_state",)),
    scorer=Embeddings(),
    # It is scored on another kind of text than it is fitted on, so that a model that has narrowed to one kind shows.
    sample=Sample("reviews-evaluation.tsv", "similarity-calibration.jsonl", frozenset({"positive"})),
    clients=Clients(
        "sentence-similarity",
        optimum=OPTIMUM,
        sentence_transformers=("SentenceTransformer", 'encode(["A text", "Another text"])'),
        javascript_texts='["A text"], { ',
    ),
)
FEATURE_EXTRACTION = Task(
    name="feature-extraction",
    reader=AnyTokens(),
    head=HiddenStates("AutoModel", output="last_hidden_state", also_gives=("pooler_output",), per_token=True),
    scorer=TokenMatch(),
    clients=Clients("feature-extraction", optimum=OPTIMUM, javascript='"A text"'),
)
