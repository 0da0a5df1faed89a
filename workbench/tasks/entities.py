"""Token classification: a tag for each word, such as those that mark out names."""

from workbench.inputs.words import Words
from workbench.scoring.entities import Entities
from workbench.tasks.head import Head
from workbench.tasks.task import Clients, Sample, Task

TAGS = frozenset({"o", "b-per", "i-per", "b-loc", "i-loc", "b-org", "i-org", "b-misc", "i-misc"})

TOKEN_CLASSIFICATION = Task(
    name="token-classification",
    aliases=("ner", "named-entity-recognition"),
    reader=Words(),
    head=Head("AutoModelForTokenClassification", ("ForTokenClassification",), per_token=True),
    scorer=Entities(),
    sample=Sample("entities-evaluation.jsonl", "entities-calibration.jsonl", TAGS),
    clients=Clients(
        "token-classification",
        optimum=("TokenClassification", "token-classification", '"Ada lives in London."'),
        javascript='"Ada lives in London."',
    ),
)
