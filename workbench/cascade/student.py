"""The cascade's small model: a recurrent network that learns the original's answers, and so needs no labels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.core import report
from workbench.scoring.scorer import kl_divergence
from workbench.scoring.summary import TEMPERATURE

COMPONENTS = 256
"""How many principal components of the original's word table the student makes its own table from."""
WORD_WIDTH = 64
STATE_WIDTH = 96
DROPOUT = 0.15
EPOCHS = 5
LEARNING_RATE = 0.004


class Lesson(NamedTuple):
    """Rows of one length, with the original's logits for them."""

    ids: Tensor
    logits: Tensor


class Student(nn.Module):
    def __init__(self, features: Tensor, classes: int) -> None:
        """`features`, of shape (vocabulary, components), is what the original knows of each word."""
        super().__init__()
        self.features = features
        self.dropout = nn.Dropout(DROPOUT)
        self.to_vector = nn.Sequential(
            nn.Linear(features.shape[1], 2 * WORD_WIDTH), nn.ReLU(), nn.Linear(2 * WORD_WIDTH, WORD_WIDTH)
        )
        self.lstm = nn.LSTM(WORD_WIDTH, STATE_WIDTH, batch_first=True, bidirectional=True)
        self.head = nn.Linear(4 * STATE_WIDTH, classes)

    def forward(self, ids: Tensor) -> Tensor:
        return self.read(self.to_vector(self.dropout(self.features[ids])))

    def read(self, vectors: Tensor) -> Tensor:
        """Read rows of word vectors in both directions, and answer from the largest and the mean of each state."""
        states, _ = self.lstm(vectors)  # (rows, length, 2 * state width)
        return self.head(torch.cat([states.amax(1), states.mean(1)], dim=1))

    def word_table(self) -> Tensor:
        """Return every word's vector. A word that no lesson had still gets a good one, from the words like it."""
        return self.to_vector(self.features)


def principal_components(table: Tensor) -> Tensor:
    """Return each word's place along the directions in which the table varies most, at a typical size of 1."""
    centred = table - table.mean(0)
    _, directions = torch.linalg.eigh(centred.T @ centred)  # the strongest come last
    components = centred @ directions[:, -COMPONENTS:]
    return components / components.std()


def train(features: Tensor, lessons: list[Lesson]) -> Student:
    """Return a student that has learnt the original's softened probabilities."""
    torch.manual_seed(0)
    student = Student(features, classes=lessons[0].logits.shape[1])
    order = torch.cat([torch.randperm(len(lessons)) for _ in range(EPOCHS)]).tolist()
    optimizer = torch.optim.AdamW(student.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=len(order))
    usual_rows = sum(len(lesson.ids) for lesson in lessons) / len(lessons)

    for step, index in enumerate(order):
        report("training", step / len(order))
        ids, logits = lessons[index]
        loss = kl_divergence(student(ids) / TEMPERATURE, logits / TEMPERATURE).sum() / usual_rows
        loss.backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return student.eval().requires_grad_(False)


def best_sharpness(ours: Tensor, theirs: Tensor) -> float:
    """Return the factor on the student's logits that brings its probabilities closest to the original's.

    This is temperature scaling. It changes no answer.
    """
    factors = torch.logspace(-1, 1, 81)
    distances = torch.stack([kl_divergence(factor * ours, theirs).mean() for factor in factors])
    return float(factors[distances.argmin()])
