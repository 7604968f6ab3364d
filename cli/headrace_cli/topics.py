"""The command for a cluster's administrator."""

from typing import Annotated

import typer

from headrace_cli.arguments import Config, load
from headrace_cli.output import Json, report


def topics(
    config: Config,
    check: Annotated[bool, typer.Option("--check", help="Say what is missing or wrong in the cluster.")] = False,
    create: Annotated[bool, typer.Option("--create", help="Create what is missing, and check the rest.")] = False,
    as_json: Json = False,
) -> None:
    """Show the topics that the loop needs, with their settings. Without an option, Kafka is not asked."""
    from headrace_infra.provision import create_topics, find_misfits, survey
    from headrace_infra.topic_plan import MOST_REPLICAS, Misfit, plan_topics

    settings, cluster = load(config)
    kafka = settings.kafka
    needs = settings.topics, kafka.partitions, kafka.retention_days, settings.rewards.window_seconds is not None
    if not (check or create):
        plans = plan_topics(*needs, kafka.replicas or MOST_REPLICAS)
        keys = "name", "partitions", "replicas", "settings", "records"
        return report({"topics": [{key: getattr(plan, key) for key in keys} for plan in plans]}, as_json)
    if create:
        create_topics(cluster, *needs)
    admin = cluster.admin()
    metadata, plans = survey(cluster, admin, *needs)
    present = [plan for plan in plans if plan.name in metadata.topics]
    found = [Misfit(plan.name, "missing, or hidden", "create it", True) for plan in plans if plan not in present]
    found += find_misfits(admin, metadata, present)
    report({"topics": len(present), "problems": [misfit._asdict() for misfit in found]}, as_json)
    if any(misfit.fatal for misfit in found):
        raise typer.Exit(1)
    return None
