"""Regression: one score for a text or a pair, as a reranker gives."""

from workbench.checkpoints import Config
from workbench.checkpoints.config import gives_scores, label_names
from workbench.inputs.documents import TextsTogether
from workbench.scoring.ranking import Scores
from workbench.tasks.classification import TEXT_CLASSIFICATION
from workbench.tasks.embeddings import PooledLogits
from workbench.tasks.head import Head
from workbench.tasks.task import Clients, Sample, Task

PASSAGES = Sample("passages-evaluation.jsonl", "passages-calibration.jsonl")
CROSS_ENCODER = ("CrossEncoder", 'predict([("A query", "A passage")])')


class OneScore(Head):
    def suits(self, config: Config) -> bool:
        return len(label_names(config)) == 1 and not gives_scores(config)


class PooledScore(PooledLogits):
    """A sentence-transformers reranker."""

    def suits(self, config: Config) -> bool:
        return gives_scores(config)


REGRESSION = Task(
    name="regression",
    aliases=("reranking", "text-ranking", "rerank"),
    stands_in_for=(TEXT_CLASSIFICATION.name,),
    reader=TextsTogether(),
    head=OneScore("AutoModelForSequenceClassification", ("ForSequenceClassification",)),
    scorer=Scores(),
    sample=PASSAGES,
    clients=Clients(
        "text-ranking",
        optimum=("SequenceClassification", "text-classification", '{"text": "A query", "text_pair": "A passage"}'),
        sentence_transformers=CROSS_ENCODER,
        javascript_texts='["A query"], { text_pair: ["A passage"], ',
    ),
)
POOLED_REGRESSION = Task(
    name="pooled-regression",
    stands_in_for=(TEXT_CLASSIFICATION.name, REGRESSION.name),
    reader=TextsTogether(),
    head=PooledScore("AutoModel", ("ForSequenceClassification",), also_gives=("last_hidden_state",)),
    scorer=Scores(),
    sample=PASSAGES,
    clients=Clients("text-ranking", sentence_transformers=CROSS_ENCODER),
)
