"""The learner: stores steps, trains in journalled rounds and publishes policy versions."""
