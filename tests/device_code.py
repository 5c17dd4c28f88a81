"""Finds the kernels in the source."""

import re

from keysift.cuda import headers


def kernels_in(*folders):
    text = "".join(path.read_text() for folder in folders for path in (headers.PACKAGE / folder).rglob("*.cuh"))
    text = re.sub(r"__launch_bounds__\((?:[^()]|\([^()]*\))*\)", "", text)
    return set(re.findall(r"__global__\s+void\s+(\w+)", text))
