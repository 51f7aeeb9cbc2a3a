"""What the user's Python files say, and which of them import which, read without running them."""

import ast
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cbmcore.config.errors import UserError

OUR_PACKAGES = ("cbmcore", "sweeps", "analysis")
_LIBRARIES_THAT_TRAIN = ("torch", "numpy", "cbmcore")


def is_main_guard(statement: ast.stmt) -> bool:
    return ast.unparse(statement).startswith("if __name__ == '__main__'")


def _statements(file: Path) -> list[ast.stmt]:
    """Parse a file's code, without its comments and without the study itself."""

    def is_study(node: ast.stmt) -> bool:
        return is_main_guard(node) or ast.unparse(node).startswith(("STUDY = ", "STUDY: ", "from sweeps import"))

    try:
        module = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}.") from None
    body = module.body[1:] if ast.get_docstring(module) else module.body
    return [node for node in body if not is_study(node)]


def _nodes(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def _bound_names(node: ast.AST) -> set[str]:
    is_import = isinstance(node, ast.Import | ast.ImportFrom)
    return {alias.asname or alias.name.partition(".")[0] for alias in getattr(node, "names", ()) if is_import}


@dataclass(frozen=True)
class LocalModules:
    """The modules in a study's folder."""

    folder: Path

    def files_of(self, module: str, start: Path | None = None) -> set[Path]:
        """Return the files that importing a module runs: its own, and its packages'."""
        parts = module.split(".") if module else []
        if start is None and parts[:1] and parts[0] in OUR_PACKAGES:
            return set()
        places = [(start or self.folder).joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
        return {
            file for place in places for file in (place.with_suffix(".py"), place / "__init__.py") if file.is_file()
        }

    def _imported_by(self, node: ast.AST, file: Path) -> set[Path]:
        match node:
            case ast.Import(names):
                return {found for alias in names for found in self.files_of(alias.name)}
            case ast.ImportFrom(module, names, level):
                start = file.parents[level - 1] if level else None
                package = f"{module}." if module else ""
                return {found for alias in names for found in self.files_of(package + alias.name, start)}
            case ast.Call(function, [ast.Constant(str(module))]):
                return (
                    self.files_of(module) if ast.unparse(function).endswith(("import_module", "__import__")) else set()
                )
        return set()

    def reached_from(self, files: Iterable[Path], without: Collection[Path] = ()) -> set[Path]:
        """These files and all that they import, also inside functions."""
        reached = set(without)
        waiting = set(files)
        while waiting - reached:
            file = (waiting - reached).pop()
            reached.add(file)
            waiting |= {found for node in _nodes(_statements(file)) for found in self._imported_by(node, file)}
        return reached - set(without)

    def meanings(self, defining_file: Path, study_file: Path | None = None) -> list[str]:
        """The code that a definition may depend on.

        That is its own file, the study file, and what they import. A module that the study file only imports, or uses
        only to run the study, doesn't count unless it changes another module.
        """
        statements = _statements(study_file) if study_file else []
        names_read = {node.id for node in _nodes(statements) if isinstance(node, ast.Name)} | {"*"}
        roots = {defining_file}
        for node in _nodes(statements):
            imported = self._imported_by(node, study_file or defining_file)
            is_unused = node in statements and names_read.isdisjoint(_bound_names(node))
            if not is_unused or any(map(self._changes_other_modules, imported)):
                roots |= imported
        needed = self.reached_from(roots, without=[study_file] if study_file else [])
        texts = ["\n".join(map(ast.unparse, _statements(file))) for file in needed]
        if study_file:
            imports = [(node, self._imported_by(node, study_file)) for node in statements]
            kept = [node for node, files in imports if not files or files & needed]
            texts.append("\n".join(map(ast.unparse, kept)))
        return sorted(texts)

    def _changes_other_modules(self, file: Path) -> bool:
        """Whether importing it does something like `helper.SCALE = 2` or `torch.set_default_dtype(...)`."""
        statements = _statements(file)
        modules = set()
        for node in statements:
            if self._imported_by(node, file) or any(name in ast.unparse(node) for name in _LIBRARIES_THAT_TRAIN):
                modules |= _bound_names(node)
        acts = [node for node in statements if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign)]
        return any(ast.unparse(node).startswith(tuple(f"{name}." for name in modules)) for node in acts)
