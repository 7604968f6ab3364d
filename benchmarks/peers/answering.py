"""A peer's process stays for the whole pass, so that its imports are paid for once."""

import json
import os
import sys


def answer(*functions):
    """Each line of input names a function and its arguments, and gets a line of JSON back."""
    jobs = {function.__name__: function for function in functions}
    # Whatever a library prints goes to stderr from here on.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for name, arguments in map(json.loads, sys.stdin):
            print(json.dumps(jobs[name](**arguments)), file=answers, flush=True)
