"""`python -m tests.simulated.cuda_lines PYTEST_ARGUMENTS...` lists the CUDA-only lines that those tests do not execute.

It measures the package in the present folder. A line is CUDA-only if it uses `torch.cuda` or NCCL, lies under a
condition that only a GPU meets, follows a return that every CPU takes, or is in a function that only a GPU calls.
"""

import ast
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import coverage

USES_CUDA = re.compile(r"torch\.(backends\.)?cuda\.|ProcessGroupNCCL|ProfilerActivity\.CUDA")
ON_A_GPU = re.compile(r'== "cuda"|is_cuda|CUDA in|_asleep|_can_sleep|_offload|\bgpus\b(?! or)|_are_copied$')
ON_A_CPU = re.compile(r'== "cpu"$|!= "cuda"$|^not getattr\(tensor, "is_cuda"|^not self._are_copied')
ONLY_FOR_A_GPU = re.compile(
    r"offload\.py|:(CudaGraphs|_refuse_waits|flash_attn|torch_varlen|varlen_arguments|pool_bytes|leave_out|"
    r"free_and_total_bytes|set_expandable_segments|_wake_up|capture_begin|capture_end)$"
)


def lines_of(nodes):
    return {line for node in nodes for line in range(node.lineno, node.end_lineno + 1)}


def cuda_only_lines(path):
    source = path.read_text()
    lines = {number for number, line in enumerate(source.splitlines(), 1) if USES_CUDA.search(line)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ONLY_FOR_A_GPU.search(f"{path}:{node.name}"):
            functions = [one for one in ast.walk(node) if isinstance(one, ast.FunctionDef)]
            lines |= lines_of(statement for function in functions for statement in function.body)
        body = getattr(node, "body", None)
        for place, statement in enumerate(body if isinstance(body, list) else []):
            if isinstance(statement, ast.If):
                condition = ast.get_source_segment(source, statement.test)
                if ON_A_CPU.search(condition):
                    returns = isinstance(statement.body[-1], ast.Return)
                    lines |= lines_of(body[place + 1 :] if returns else statement.orelse)
                elif ON_A_GPU.search(condition):
                    lines |= lines_of(statement.body)
    return lines


def report(data_folder):
    measurement = coverage.Coverage(data_file=f"{data_folder}/lines", config_file=False)
    measurement.combine(keep=True)
    total, unexecuted = 0, []
    for path in sorted(Path("verl_lite").rglob("*.py")):
        _, statements, _, missing, _ = measurement.analysis2(str(path.resolve()))
        marked, text = cuda_only_lines(path), path.read_text().splitlines()
        total += len(marked & set(statements))
        unexecuted += [f"{path}:{line}: {text[line - 1].strip()}" for line in sorted(marked & set(missing))]
    print(*unexecuted, f"{len(unexecuted)} of {total} CUDA-only statements were not executed.", sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        env = {"CUDA_COVERAGE_DATA": f"{folder}/lines", "PYTHONPATH": str(Path(__file__).with_name("measured"))}
        subprocess.run([sys.executable, "-m", "pytest", *sys.argv[1:]], env=os.environ | env)
        report(folder)
