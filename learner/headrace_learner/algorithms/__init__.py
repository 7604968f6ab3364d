"""The maths: networks, losses and optimiser, with no I/O. A plug-in algorithm needs only the names here."""

from headrace_learner.algorithms.batches import Batches
from headrace_learner.algorithms.kit import Algorithm, Kit

__all__ = ["Algorithm", "Batches", "Kit"]
