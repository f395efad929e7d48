"""The package's imports point one way."""

import ast

from .conftest import ROOT

#: Each may import only from those before it.
LAYERS = (
    *("core", "data", "descriptors", "evaluation", "metric", "fitting"),
    *("integrations", "reid", "experiments", "report", "cli"),
)


def test_no_layer_imports_a_later_one():
    package = ROOT / "mcekiss_torch"
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(LAYERS)
    for path in package.glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                target = (node.module or node.names[0].name).partition(".")[0]
                earlier = LAYERS[: LAYERS.index(path.parent.name)]
                assert target in (*earlier, "__version__"), f"{path} imports {target}"
