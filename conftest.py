import os
import sys

import numpy as np
import pytest

import scatterops

collect_ignore_glob = ["scatterops/_frameworks/*", "scatterops/_kernels/cuda/*"]  # They import optional libraries.

# Process groups that the tests make, in any process, listen on the loopback interface alone.
os.environ["GLOO_SOCKET_IFNAME"] = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")


@pytest.fixture(autouse=True, scope="session")
def _names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update({name: getattr(scatterops, name) for name in scatterops.__all__}, np=np)
