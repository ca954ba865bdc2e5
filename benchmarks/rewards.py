"""The rewards that both trainers use."""

import re
import zlib


def hashed(solution_str, ground_truth):
    """No group is constant, so no response can be skipped."""
    return zlib.crc32(solution_str.encode()) % 1000 / 1000


def right_or_wrong(solution_str, ground_truth):
    return float(re.findall(r"-?\d+", solution_str.replace(",", ""))[-1:] == [ground_truth])
