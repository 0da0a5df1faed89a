"""Extractive question answering: the span of a context that answers a question."""

from typing import Any

from workbench.inputs.questions import QuestionAndContext
from workbench.scoring import Tensor
from workbench.scoring.spans import Spans
from workbench.tasks.head import Head
from workbench.tasks.task import Clients, Sample, Task


class StartAndEnd(Head):
    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        import torch

        return torch.stack([result["start_logits"], result["end_logits"]], -1)


QUESTION_ANSWERING = Task(
    name="question-answering",
    aliases=("qa", "squad"),
    reader=QuestionAndContext(),
    head=StartAndEnd("AutoModelForQuestionAnswering", ("ForQuestionAnswering",), "span_logits", per_token=True),
    scorer=Spans(),
    sample=Sample("questions-evaluation.jsonl", "questions-calibration.jsonl"),
    clients=Clients(
        "question-answering",
        optimum=("QuestionAnswering", "question-answering", 'question="Who won?", context="Ada won."'),
        javascript='"Who wrote it?", "Ada wrote it."',
    ),
)
