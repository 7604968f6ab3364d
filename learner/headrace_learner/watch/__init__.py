"""What operators see of a running loop: returns, the fleet, conditions and metrics."""
