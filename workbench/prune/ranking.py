"""The mathematics of choosing units.

An output projection computes W x from its units x. If only some are kept, W can be refitted to predict the lost ones
from them, so a unit is worth only what the units before it cannot predict. Picking the most valuable one again
and again is a pivoted Cholesky factorisation of the Gram matrix H = sum(x x^T).
"""

from collections.abc import Iterable

import torch

DAMPING = 0.04
BLOCK = 64


def damp(gram: torch.Tensor) -> torch.Tensor:
    """Add a little to the diagonal, in place, so that a few thousand tokens are not overfitted."""
    gram.diagonal().add_(DAMPING * gram.diagonal().mean() + 1e-12)
    return gram


def rank(gram: torch.Tensor, weight: torch.Tensor, size: int) -> list[int]:
    """Return all units, the most valuable first. `weight` has the metric of the output error multiplied in."""
    gram, cross = gram.clone(), weight @ gram
    left = torch.arange(len(gram) // size)
    order: list[int] = []
    while len(left):
        best = _best_head(gram, cross, size) if size > 1 else _best_neurons(gram, cross)
        order += left[best].tolist()
        stays = torch.ones(len(left), dtype=torch.bool).index_fill_(0, best, False)
        taken = (~stays).repeat_interleave(size)
        rest = stays.repeat_interleave(size).nonzero()[:, 0]
        rows = gram[taken]
        link = rows[:, rest]
        explained = torch.linalg.solve(rows[:, taken], link)
        gram = gram.index_select(0, rest).index_select(1, rest).addmm_(link.T, explained, alpha=-1)
        cross = cross.index_select(1, rest).addmm_(cross[:, taken], explained, alpha=-1)
        left = left[stays]
    return order


def _best_head(gram: torch.Tensor, cross: torch.Tensor, size: int) -> torch.Tensor:
    heads = [slice(start, start + size) for start in range(0, len(gram), size)]
    gains = [(torch.linalg.solve(gram[h, h], cross[:, h].T) * cross[:, h].T).sum() for h in heads]
    return torch.stack(gains).argmax()[None]


def _best_neurons(gram: torch.Tensor, cross: torch.Tensor) -> torch.Tensor:
    """Return the next best neurons, picked one by one from a shortlist so that near-duplicates are not both taken."""
    shortlist = (cross.square().sum(0) / gram.diagonal()).topk(min(len(gram), 4 * BLOCK)).indices
    gram = gram[shortlist][:, shortlist]
    cross = cross[:, shortlist]
    taken = torch.zeros(len(shortlist), dtype=torch.bool)
    picked = []
    for _ in range(min(BLOCK, len(shortlist))):
        best = int((cross.square().sum(0) / gram.diagonal()).masked_fill(taken, -1).argmax())
        share = gram[best] / gram[best, best]
        cross = cross.addr(cross[:, best], share, alpha=-1)
        gram = gram.addr(gram[best], share, alpha=-1)
        taken[best] = True
        picked.append(best)
    return shortlist[picked]


def losses(gram: torch.Tensor, weight: torch.Tensor, samples: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return the squared error left on `samples` if the first k columns are kept and refitted, for every k.

    Columns come in ranked order. With H = L L^T, z = L^-1 x is what each column adds to those before it,
    and W x = (W L) z. A refit loses exactly the terms from k on, which are nearly uncorrelated.
    """
    factor = torch.linalg.cholesky(gram)
    energy = sum(torch.linalg.solve_triangular(factor, x.T, upper=False).square().sum(1) for x in samples)
    terms = (weight @ factor).square().sum(0) * energy
    return torch.nn.functional.pad(terms.flip(0).cumsum(0).flip(0), (0, 1))


def refit(gram: torch.Tensor, cross: torch.Tensor) -> torch.Tensor:
    """Return the least-squares change to a weight, from sum(x x^T) and sum(x error^T)."""
    return torch.linalg.solve(damp(gram), cross).T
