"""From weights to policy versions that agents run."""
