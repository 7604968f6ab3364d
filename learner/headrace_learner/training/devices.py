"""Chooses the training device."""

import torch

from headrace_learner.ranks.group import local_rank
from headrace_learner.settings import TrainingSettings
from headrace_schemas.errors import HeadraceError


def choose_device(settings: TrainingSettings) -> torch.device:
    """The ranks of one machine take a GPU each, from the one named on. Also applies the cap on GPU memory."""
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(settings.device.partition(":")[2] or 0) + local_rank()
    if index >= (count := torch.cuda.device_count()):
        raise HeadraceError(f"training.device: cuda:{index} was asked for, but torch sees {count} GPUs")
    total_mb = torch.cuda.get_device_properties(index).total_memory / 2**20
    torch.cuda.set_per_process_memory_fraction(min(1.0, (settings.gpu_memory_mb or total_mb) / total_mb), index)
    return torch.device("cuda", index)


def describe(device: torch.device) -> str:
    """Names what decides rounding: the GPU's model, or the CPU's instruction set."""
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.backends.cpu.get_cpu_capability()})"


def gpu_bytes(device: torch.device) -> int | None:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else None
