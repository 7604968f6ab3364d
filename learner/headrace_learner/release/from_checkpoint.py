"""The policy in a checkpoint, as ONNX. Needs no Kafka, and works beside a running learner."""

import logging
from pathlib import Path

from headrace_learner import plugins
from headrace_learner.algorithms.assembly import Assembly
from headrace_learner.checkpoints import contents
from headrace_learner.checkpoints.catalog import Copy, complete, copies, readable
from headrace_learner.checkpoints.location import LocationError, locations
from headrace_learner.checkpoints.manifest import Summary
from headrace_learner.checkpoints.parts import whole
from headrace_learner.release.onnx_export import OnnxExporter
from headrace_learner.settings import Recipe, Settings
from headrace_schemas.errors import HeadraceError, MalformedError

logger = logging.getLogger(__name__)


def export_checkpoint(settings: Settings, folder: Path, name: str) -> tuple[Summary, bytes]:
    """`name` is an id, or `latest`. `folder` holds the settings file."""
    found = complete(copies(locations(settings), lambda error: logger.warning("%s", error)))
    by_rank: list[list[Copy]] = next(
        (by_rank for known, by_rank in found.items() if name in (str(known), "latest")), [[]]
    )
    problem = f"there is no checkpoint called {name}; `headrace checkpoints list` shows them"
    for copy in by_rank[0]:
        try:
            parts = readable([[copy], *by_rank[1:]], deep=False)
            weights = contents.read_state(*parts[0])["algorithm"]
        except (MalformedError, LocationError) as error:
            problem = f"checkpoint {copy.id} cannot be read anywhere: {error}"
            continue
        summary = whole([part.summary for part in parts])
        recipe = Recipe.model_validate_json(summary.settings)
        plugins.require_trusted(recipe.plugins - {recipe.rewards.function}, settings.plugins, folder)
        assembly = Assembly(summary.spaces, recipe)
        assembly.load(weights)
        return summary, OnnxExporter(assembly, settings.name).export(summary.progress, checkpoint=summary.id)
    raise HeadraceError(problem)
