"""The checks on exports that fail."""

import io
import tempfile
from pathlib import Path

import numpy as np

from workbench.lessons.checks import Hint, exercise, hint_for, name_in, on_each, random
from workbench.lessons.feedback import Answer, in_worker
from workbench.pipeline.diagnosis import diagnose


def _shares(odds: np.ndarray, axis: int = -1) -> np.ndarray:
    return odds / odds.sum(axis, keepdims=True)


@exercise
def softmax(answer: Answer) -> Hint:
    """Do what XSoftmax.forward does, with no call to apply. A trace that calls into Python cannot be saved."""
    cases = [(random(2, 5), np.arange(5) < 3), (random(2, 3, 3) - 40, np.array([[[1, 0, 1]], [[0, 1, 0]]]) > 0)]

    def traced_and_saved() -> list[np.ndarray] | None:
        import torch

        results = []
        for scores, mask in cases:
            inputs = torch.tensor(scores), torch.tensor(mask)
            if written(inputs[0].clone(), inputs[1]) is None:
                return None
            traced = torch.jit.trace(lambda a, b: written(a.clone(), b), inputs)
            torch.jit.save(traced, io.BytesIO())
            results.append(traced(*inputs).numpy())
        return results

    written = answer.written
    for (scores, mask), given in zip(cases, Answer(in_worker(traced_and_saved))(), strict=True):
        odds = np.exp(scores)
        hint = hint_for(
            given, _shares(odds * mask), "Fill the masked scores with -1e9, and take the softmax along the last axis.",
            (_shares(odds), "You left the mask out. The scores where it is False must get no attention."),
            (_shares(odds * ~mask), "The mask is True for the scores to keep, so fill those of ~mask."),
            (_shares(np.exp(scores * mask)), "A score of 0 still gets attention. Use a large negative number."),
            (_shares(odds) * mask, "Those shares do not add up to 1. Apply the mask before the softmax."),
        )  # fmt: skip
        if hint:
            return hint
    return None


@on_each(([7, 8, 9, 10, 11], 8), ([4], 12), ([5, 0, 6], 5), ([3, 2, 1], 3))
def padding(answer: Answer, ids: list[int], length: int) -> Hint:
    """Return two arrays of the new length: the ids and the mask. np.pad(a, (0, n)) puts n zeros after a."""
    padded, mask = answer(np.array(ids), length)
    spare = (0, length - len(ids))
    is_real = np.arange(length) < len(ids)
    return hint_for(
        padded, np.pad(ids, spare), "Keep the ids, and add zeros after them up to the length.",
        (np.pad(ids, spare[::-1]), "Zeros in front move every token to another position. Put them at the end."),
        (np.pad(ids, (0, length)), "The length counts the ids too. Add only as many zeros as are missing."),
    ) or hint_for(
        mask, is_real, "The mask is 1 for each real token, and 0 for the padding.",
        (np.ones(length), "With a mask of all ones, the model would read the padding as words."),
        (~is_real, "The mask is the wrong way round. Real tokens get 1."),
        (np.pad(ids, spare) != 0, "A real token can have the id 0 too. Go by the number of ids, not by their values."),
    )  # fmt: skip


@on_each((70, 200), (123, 301), (0, 40), (50, 50))
def download(answer: Answer, held: int, size: int) -> Hint:
    """Return bytes. source.read_bytes() gives the whole file, and a slice of that gives a part."""
    whole = np.random.default_rng(size).bytes(size)
    with tempfile.TemporaryDirectory() as folder:
        partial = Path(folder, "partial")
        partial.write_bytes(whole[:held])
        source = Path(folder, "source")
        source.write_bytes(whole)
        given = bytes(answer(partial, source))
    if given == whole[held:]:
        return None
    if given in (whole, whole[:held]):
        return "Your bytes are added to the end of the file, so leave out those that it has already."
    if given in (whole[held - 1 :], whole[held + 1 :]):
        return f"You are one byte off. A file of {held} bytes has the indices 0 to {held - 1}."
    if given == whole[70:]:
        return "The 70 was only an example. Take the length from the short file."
    return f"The file has {held} of {size} bytes, and you gave {len(given)}. Start exactly where it ends."


@on_each((np.array([[-100, 0, 7], [3, 120, -2]]), 0.25, 3), (np.array([0, 255]), 0.01, 200), (np.array([[-5]]), 1.5, 0))
def dequantizer(answer: Answer, integers: np.ndarray, scale: float, zero: int) -> Hint:
    """Return an array of floats. Lesson 1 has the formula."""
    return hint_for(
        answer(integers, scale, zero), (integers - zero) * scale, "Take the zero point away, then apply the scale.",
        (integers * scale, "You left the zero point out. It is the integer that stands for 0."),
        ((integers + zero) * scale, "Quantizing added the zero point, so take it away."),
        ((integers - zero) / scale, "Quantizing divided by the scale, so multiply by it."),
        (integers * scale - zero, "The zero point is an integer, so take it away before you multiply."),
    )  # fmt: skip


@on_each((random(4, 4), 2), (random(4, 4), 3), (random(2, 5), 1), (random(3, 2), 0), (random(2, 3), 6))
def folding(answer: Answer, weight: np.ndarray, count: int) -> Hint:
    """Return the weight as it is after so many transposes."""
    given = answer(weight, count)
    if count % 2 == 0:
        even = f"Transposes cancel in pairs, so {count} of them leave the weight as it is."
        return hint_for(given, weight, even)
    return hint_for(
        given, weight.T, "An odd number of transposes acts as one, which is weight.T.",
        (weight, f"You left the weight as it is. Of {count} transposes, one has no other to cancel it."),
        (weight[::-1, ::-1], "That turns the matrix upside down. A transpose swaps rows with columns."),
    )  # fmt: skip


@exercise
def mystery(answer: Answer, path: Path) -> Hint:
    """Give the finding's code in quotes."""
    code = name_in(answer()).replace("_", "-").replace(" ", "-")
    if code == diagnose(path)[0].code:
        return None
    if code == "truncated-file":
        return "That was the cause of the last file, but this one was never a model. Give it to wb.diagnose."
    if code in ("error", "warning", "info"):
        return "That is how serious the finding is. Its code comes next, in square brackets."
    return "Print wb.diagnose(mystery)[0]. The code stands in square brackets."
