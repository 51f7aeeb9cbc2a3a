"""What a Python file says, apart from its comments and its study."""

import ast
from pathlib import Path

OUR_PACKAGES = ("cbmcore", "sweeps", "analysis")


def is_main_guard(statement: ast.stmt) -> bool:
    return ast.unparse(statement).startswith("if __name__ == '__main__'")


def meaning(file: Path) -> str:
    """A file's code without its comments, and without the study itself."""

    def is_study(node: ast.stmt) -> bool:
        return is_main_guard(node) or ast.unparse(node).startswith(("STUDY = ", "STUDY: ", "from sweeps import"))

    module = ast.parse(file.read_bytes())
    body = module.body[1:] if ast.get_docstring(module) else module.body
    return "\n".join(ast.unparse(node) for node in body if not is_study(node))
