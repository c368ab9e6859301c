import numpy as np
import pytest

import scatterops

collect_ignore_glob = ["scatterops/_frameworks/*", "scatterops/_kernels/cuda/*"]  # They import optional libraries.


@pytest.fixture(autouse=True, scope="session")
def _names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update({name: getattr(scatterops, name) for name in scatterops.__all__}, np=np)
