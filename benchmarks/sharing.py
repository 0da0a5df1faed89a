"""How much longer each of two users of one machine waits than a user who has it alone."""

import argparse
import subprocess
import sys
import tempfile
import time

import workbench as wb

RECIPES = [wb.Recipe(quantize="int8-dynamic"), wb.Recipe(quantize="int8-dynamic", prune="structured", sparsity=0.5)]


def seconds_for(users):
    start = time.perf_counter()
    processes = [subprocess.Popen([sys.executable, __file__, "--one-user"]) for _ in range(users)]
    assert not any(process.wait() for process in processes)
    return time.perf_counter() - start


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--one-user", action="store_true", help="only do one user's work")
if parser.parse_args().one_user:
    with tempfile.TemporaryDirectory() as folder:
        bench = wb.Workbench(workspace=folder)
        assert all(bench.run(recipe).ok for recipe in RECIPES)
else:
    alone = seconds_for(1)
    together = seconds_for(2)
    print(f"One user waits {alone:.0f} s. Two wait {together:.0f} s, which is {together / alone:.2f} times as long.")
