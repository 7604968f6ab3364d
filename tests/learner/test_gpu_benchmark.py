import subprocess
import sys
from pathlib import Path

import torch

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_the_gpu_checks_pass_on_the_device_at_hand():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    result = subprocess.run(
        [sys.executable, SCRIPT, "--device", device, "--checks-only"], capture_output=True, text=True
    )

    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\nok ") == (36 if device == "cuda" else 18)
