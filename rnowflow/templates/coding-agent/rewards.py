import json
import subprocess
import sys
import tempfile
import time

from rnowflow import RewardArgs, reward

SECONDS = 10  # for all of a row's cases together; keep it well below rollout.reward_timeout
CALL = """
import json, os, resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
result, sys.stdout = sys.stdout, open(os.devnull, "w")
import solution
print("\\n" + json.dumps(solution.f(json.load(sys.stdin))), file=result)
"""


@reward(sandbox=True)
def tests(args: RewardArgs, messages: list) -> float:
    """Score the fraction of the test cases that pass. Once the time is up, the rest count as wrong."""
    cases, deadline = args.metadata["cases"], time.monotonic() + SECONDS
    return sum(output_for(given, deadline) == json.dumps(wanted) for given, wanted in cases) / len(cases)


def output_for(given: object, deadline: float) -> str:
    """Run the solution on one input, and return the last line that it prints.

    Its process never sees the expected value, so exiting with 0 earns nothing.
    It writes to a file of at most 1 MiB, since endless output would fill the memory behind a pipe.
    """
    if (seconds := deadline - time.monotonic()) <= 0:
        return ""
    with tempfile.TemporaryFile() as output:
        streams = {"input": json.dumps(given).encode(), "stdout": output, "stderr": subprocess.DEVNULL}
        try:
            subprocess.run([sys.executable, "-c", CALL], timeout=seconds, **streams)
        except subprocess.TimeoutExpired:
            return ""
        output.seek(0)
        return output.read().decode(errors="replace").rstrip().rpartition("\n")[2]
