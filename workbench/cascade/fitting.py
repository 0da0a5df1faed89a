"""Makes a student and its gate from the calibration text, and checks that their graph gives the same answers."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.cascade import gate, graph, student
from workbench.cascade.student import Lesson, Student
from workbench.core import Fault
from workbench.core.progress import in_lanes
from workbench.inputs import Batch, Runner
from workbench.inputs.tokens import Tokens

STEP_LENGTH = 768
"""The total length of a training step's rows."""
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 1000
CHECKED_ROWS = 32


def fit(table: Tensor, teacher: Runner, texts: Tokens, tokens: int, out: Path) -> list[float]:
    """Train a student on so many tokens, and save it. Return its confidence in each text that was held out.

    `table` is the original's word table, and `teacher` gives the original's logits.
    """
    shuffled = [texts.rows[index] for index in np.random.default_rng(0).permutation(len(texts.rows))]
    count = min(MOST_HELD_OUT, round(HELD_OUT_SHARE * len(shuffled)))
    held_out = replace(texts, rows=shuffled[:count])
    training = replace(texts, rows=shuffled[count:])
    fitted_gate = gate.fit(_ids(training), _ids(held_out), len(table), texts.special_ids)

    # The student never answers a long text, so it is not taught any.
    short = [row for row in training.rows if len(row["input_ids"]) <= fitted_gate.longest]
    training = replace(training, rows=short, max_length=fitted_gate.longest)
    real = _unpadded_batches(training.head(tokens // 2))
    missing = tokens - sum(batch["input_ids"].size for batch in real)
    made_up = list(islice(training.made_up(STEP_LENGTH, table), max(0, missing) // STEP_LENGTH))
    learner = student.train(student.principal_components(table), _lessons(teacher, real + made_up))

    words, scales = _in_8_bits(learner.word_table())
    tests = _lessons(teacher, _unpadded_batches(held_out))
    logits = torch.cat([learner.read(words[test.ids] * scales) for test in tests])
    sharpness = student.best_sharpness(logits, torch.cat([test.logits for test in tests]))
    arrays: dict[str, Any] = _arrays(learner, words, scales, sharpness) | fitted_gate._asdict()
    np.savez(out / graph.STUDENT, **arrays)

    rows = [ids.numpy() for test in tests for ids in test.ids]
    answers = (sharpness * logits).numpy()
    _check_graph(out, texts, fitted_gate, rows, answers)
    return [fitted_gate.confidence(ids, answer) for ids, answer in zip(rows, answers, strict=True)]


def _ids(texts: Tokens) -> list[np.ndarray]:
    return [row["input_ids"] for row in texts.rows]


def _unpadded_batches(texts: Tokens) -> list[Batch]:
    by_length = defaultdict(list)
    for index, length in enumerate(texts.lengths):
        by_length[length].append(index)
    batches = []
    for length, indices in by_length.items():
        rows = max(1, STEP_LENGTH // length)
        batches += [texts.batch(indices[start : start + rows]) for start in range(0, len(indices), rows)]
    return batches


def _lessons(teacher: Runner, batches: list[Batch]) -> list[Lesson]:
    answers = in_lanes(teacher, batches, detail="asking the original")
    return [
        Lesson(torch.from_numpy(batch["input_ids"]), torch.from_numpy(logits))
        for batch, logits in zip(batches, answers, strict=True)
    ]


def _in_8_bits(table: Tensor) -> tuple[Tensor, Tensor]:
    """Round the table with a scale for each column, which the layer that reads it can take into its weights."""
    scales = table.abs().amax(0).clamp(min=1e-12) / 127
    return torch.round(table / scales), scales


def _arrays(learner: Student, words: Tensor, scales: Tensor, sharpness: float) -> dict[str, np.ndarray]:
    """Return the student's weights in the layout of ONNX's operators."""

    def of_both_directions(name: str) -> Tensor:
        weights = torch.stack([getattr(learner.lstm, f"{name}_l0{direction}") for direction in ("", "_reverse")])
        input_gate, forget_gate, cell, output_gate = weights.chunk(4, dim=1)
        return torch.cat([input_gate, output_gate, forget_gate, cell], dim=1)

    arrays = {
        "words": words.to(torch.int8),
        "input_weight": of_both_directions("weight_ih") * scales,
        "state_weight": of_both_directions("weight_hh"),
        "bias": torch.cat([of_both_directions("bias_ih"), of_both_directions("bias_hh")], dim=1),
        "head_weight": sharpness * learner.head.weight.T.reshape(4, student.STATE_WIDTH, -1),
        "head_bias": sharpness * learner.head.bias,
    }
    return {name: array.contiguous().numpy() for name, array in arrays.items()}


def _check_graph(folder: Path, texts: Tokens, fitted: gate.Gate, rows: list[np.ndarray], answers: np.ndarray) -> None:
    """Give the graph rows of many lengths in one batch, padded on either side, and compare it with PyTorch."""
    familiar = [index for index, ids in enumerate(rows) if len(ids) <= fitted.longest]
    checked = familiar[:: max(1, len(familiar) // CHECKED_ROWS)]
    if not checked:
        return
    examples = [{"input_ids": rows[index], "attention_mask": np.ones_like(rows[index])} for index in checked]
    ask = graph.open_student(folder, threads=1)
    for pads_left in (False, True):
        batch = replace(texts, rows=examples, pads_left=pads_left).batch(range(len(examples)))
        logits, _ = ask(batch)
        if not np.allclose(logits, answers[checked], rtol=1e-3, atol=1e-3):
            message = "The graph of the cascade's small model does not give the answers that it gave in PyTorch."
            raise Fault("output-mismatch", message, "Leave the cascade out.")
