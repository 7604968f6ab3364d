"""The policy in a checkpoint, as ONNX. Needs no Kafka, and works beside a running learner."""

import logging
from pathlib import Path

from headrace_learner import plugins
from headrace_learner.algorithms.assembly import Assembly
from headrace_learner.checkpoints import contents
from headrace_learner.checkpoints.catalog import copies
from headrace_learner.checkpoints.location import LocationError, locations
from headrace_learner.checkpoints.manifest import Summary
from headrace_learner.release.onnx_export import OnnxExporter
from headrace_learner.settings import Recipe, Settings
from headrace_schemas.errors import HeadraceError, MalformedError

logger = logging.getLogger(__name__)


def export_checkpoint(settings: Settings, folder: Path, name: str) -> tuple[Summary, bytes]:
    """`name` is an id, or `latest`. `folder` holds the settings file."""
    found = copies(locations(settings), lambda error: logger.warning("%s", error))
    wanted = str(found[0].id) if found and name == "latest" else name
    problem = f"there is no checkpoint called {name}; `headrace checkpoints list` shows them"
    for copy in (copy for copy in found if str(copy.id) == wanted):
        try:
            checkpoint = copy.location.read(copy.id)
            weights = contents.read_state(copy.location, checkpoint)["algorithm"]
        except (MalformedError, LocationError) as error:
            problem = f"checkpoint {copy.id} cannot be read anywhere: {error}"
            continue
        summary = checkpoint.summary
        recipe = Recipe.model_validate_json(summary.settings)
        plugins.require_trusted(recipe.plugins - {recipe.rewards.function}, settings.plugins, folder)
        assembly = Assembly(summary.spaces, recipe)
        assembly.load(weights)
        return summary, OnnxExporter(assembly, settings.name).export(summary.progress, checkpoint=summary.id)
    raise HeadraceError(problem)
