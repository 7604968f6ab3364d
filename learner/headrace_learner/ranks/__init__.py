"""Several processes as one learner. A lone learner is rank 0 of 1, and runs the same code."""
