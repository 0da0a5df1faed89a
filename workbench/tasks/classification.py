"""Classification: one label for a text or a pair of texts, or several at once."""

from workbench.checkpoints import Config
from workbench.checkpoints.config import has_setfit_head, label_names
from workbench.inputs.text import Text
from workbench.scoring.classes import Classes
from workbench.tasks.embeddings import PooledLogits
from workbench.tasks.head import Head
from workbench.tasks.task import REVIEWS, Clients, Task

SENTIMENT = REVIEWS._replace(labels=frozenset({"positive", "negative"}))


class Classifier(Head):
    def suits(self, config: Config) -> bool:
        return len(label_names(config)) > 1 and config.get("problem_type") != "regression"


class SetFitHead(PooledLogits):
    """`models.setfit` has turned its pickled classifier into a dense step."""

    needs_trust = True

    def suits(self, config: Config) -> bool:
        return has_setfit_head(config)


TEXT_CLASSIFICATION = Task(
    name="text-classification",
    aliases=("classification", "sequence-classification", "sentiment-analysis", "zero-shot-classification"),
    reader=Text(prompts=("Text", "Second text")),
    head=Classifier("AutoModelForSequenceClassification", ("ForSequenceClassification",)),
    scorer=Classes(),
    sample=SENTIMENT,
    safe_sparsity={"structured": 0.5, "magnitude": 0.3, "block": 0.3},
    can_cascade=True,
    clients=Clients(
        "text-classification",
        optimum=("SequenceClassification", "text-classification", '"A fine film."'),
        javascript='"A fine film."',
    ),
)
SETFIT_CLASSIFICATION = Task(
    name="setfit-classification",
    stands_in_for=(TEXT_CLASSIFICATION.name,),
    reader=Text(),
    head=SetFitHead("AutoModel", also_gives=("last_hidden_state",)),
    scorer=Classes(),
    sample=SENTIMENT,
)
