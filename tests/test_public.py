"""The manual lists what is public, and the code marks the same."""

import ast
import inspect
import re
from pathlib import Path

import trt_fmha_plugin

PACKAGE = Path(trt_fmha_plugin.__file__).parent
MANUAL = (PACKAGE.parent / "docs" / "commands.md").read_text()
SECTION = MANUAL.partition("\n## Python\n")[2].partition("\n## ")[0]
LISTED = {
    module: sorted(re.findall(r"`(\w+)`", names))
    for module, names in re.findall(r"^\| `(trt_fmha_plugin[\w.]*)` \|(.*)", SECTION, re.M)
}


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def test_just_the_listed_modules_have_all_and_it_has_the_listed_names():
    exported = {
        module_name(path): sorted(ast.literal_eval(statement.value))
        for path in PACKAGE.rglob("*.py")
        for statement in ast.parse(path.read_text()).body
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__"
    }
    assert exported == LISTED


def test_every_other_package_and_top_module_says_that_it_is_private():
    paths = [*PACKAGE.rglob("__init__.py"), *PACKAGE.glob("[!_]*.py")]
    unmarked = {
        module_name(path)
        for path in paths
        if not ast.get_docstring(ast.parse(path.read_text())).startswith("Private. ")
    }
    assert unmarked == set(LISTED)


def test_each_function_is_described_with_arguments_that_it_has():
    described = dict(re.findall(r"^\| `(\w+)\((.*?)\)` \|", SECTION, re.M))
    assert set(described) == {name for name in trt_fmha_plugin.__all__ if name.islower()}
    for name, arguments in described.items():
        function = getattr(trt_fmha_plugin, name)
        # The subpackage `rewrite` stands for its function.
        parameters = inspect.signature(getattr(function, name, function)).parameters
        named = set(re.findall(r"(?:^|, )(\w+)", arguments))
        assert named <= set(parameters) if "..." in arguments else named == set(parameters), name
