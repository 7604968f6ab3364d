import time


def wait_until(condition, what, seconds=60.0):
    """Poll until `condition` gives something true, and return that. `what` may be a function, for late details."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up after {seconds:g} s waiting for {what() if callable(what) else what}")
        time.sleep(0.02)
    return result
