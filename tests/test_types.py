"""A type checker accepts what users rightly write, and rejects their mistakes."""

import inspect
import pickle
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import keysift as ks

ROOT = Path(__file__).parent.parent
# Reading all of these libraries would slow mypy down, so it reads only the modules that define their arrays.
CONFIG = f"""
[mypy]
strict = True
mypy_path = {ROOT / "src"}
follow_imports = silent
[mypy-torch.*,jax.*,jaxlib.*,polars.*,numba.*,llvmlite.*,narwhals.*,cuda.*,joblib.*,ml_dtypes.*]
follow_imports = skip
follow_imports_for_stubs = True
[mypy-torch,torch._C,torch._tensor,torch.nn,torch.nn.parameter,jax,jax._src.basearray,polars,polars.series,polars.series.series]
follow_imports = silent
"""


def test_mypy_judges_a_users_script(tmp_path):
    (tmp_path / "mypy.ini").write_text(CONFIG)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "readme.py").write_text(example)
    (tmp_path / "script.py").write_text((ROOT / "tests/typed_script.py").read_text())
    command = [sys.executable, "-m", "mypy", "readme.py", "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("kind", [ks.TopK, ks.Merged, ks.Found, ks.Popped])
def test_results_take_an_array_type_and_pickle(kind):
    assert typing.get_origin(kind[int]) is kind
    result = kind(*range(len(kind._fields)))
    copy = pickle.loads(pickle.dumps(result))
    assert type(copy) is kind and copy == result


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 does not record overloads")
def test_overloads_take_every_keyword():
    for call in ks.unique, ks.merge, ks.sample_logits, ks.HashMap.insert, ks.Indexer.insert:
        names = set()
        for overload in typing.get_overloads(call):
            names |= set(inspect.signature(overload).parameters) - {"kw"}
            for shared in typing.get_args(typing.get_type_hints(overload).get("kw")):
                names |= set(shared.__annotations__)
        assert names == set(inspect.signature(call).parameters), call
