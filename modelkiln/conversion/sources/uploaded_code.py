"""Import the Python files of an upload. Only the process that hosts uploaded code does this."""

import ast
import contextlib
import importlib.util
import inspect
import os
import shutil
import sys
import traceback
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.core.names import unknown_name
from modelkiln.conversion.recognise.choice import named_file
from modelkiln.conversion.recognise.found import File, FoundModel
from modelkiln.conversion.sources.interface import Context


class UploadedCode:
    """An upload's files, laid out so that its code finds its own modules and data, and what `code` names in them."""

    def __init__(self, found: FoundModel, context: Context) -> None:
        self._found, self._root = found, context.scratch / "code"
        self.files = python_files(found)
        self._modules: dict[File, ModuleType] = {}
        typed, _, self.builder = (
            context.options.code.partition(":") if isinstance(context.options.code, str) else ("", "", "")
        )
        self.named = self._file_called(typed.strip()) if typed else None
        for file in {file.name: file for file in (found.main, *found.others, *found.files)}.values():
            (path := self._root / file.name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.path, path) if file in self.files else path.symlink_to(file.path.resolve())
        folder = (self.named or found.main).folder
        sys.path[:0] = [str(self._root / each) for each in (folder, *folder.parents)]
        top = self._top_of(self._root / self.named.name) if self.named else self._root / folder
        os.chdir(top if top.is_relative_to(self._root) else self._root)

    def _file_called(self, typed: str) -> File:
        if not self.files:
            message = f"`code` names {typed}, and the upload has no Python file."
            raise ModelkilnError("missing_files", message, "Upload it with the model, and any file that it imports.")
        name = typed.removeprefix("./") if typed.endswith(".py") else f"{typed.replace('.', '/')}.py"
        return named_file(name, self.files, "single Python file")

    def named_module(self) -> ModuleType | None:
        """Import the file that `code` names, if it names one."""
        return self.module_of(self.named) if self.named else None

    def module_of(self, file: File) -> ModuleType:
        if file not in self._modules:
            self._modules[file] = self._import(self._root / file.name)
            self._found.also_read.extend(each for each in self._imported() if each not in self._found.files)
        return self._modules[file]

    def _import(self, path: Path) -> ModuleType:
        """Import a file under the name that its own package gives it, or under another if a library has that."""
        top = self._top_of(path)
        if str(top) not in sys.path:
            sys.path.insert(0, str(top))
        name = ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__")
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        spec = importlib.util.spec_from_file_location(f"uploaded_{name}" if name in sys.modules else name, path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _top_of(self, path: Path) -> Path:
        """The folder that holds a file's package, from which its author ran it. A package may lack __init__.py."""
        levels = [node.level for node in _statements_in(path) if isinstance(node, ast.ImportFrom)]
        inside = [folder for folder in path.parents if folder.is_relative_to(self._root)]
        start = min(max(levels, default=0), len(inside) - 1)
        return next(folder for folder in list(path.parents)[start:] if not (folder / "__init__.py").exists())

    @contextlib.contextmanager
    def imported_afresh(self) -> Iterator[None]:
        """Meanwhile, each of the upload's files runs again when it is asked for."""
        earlier, own, self._modules = self._in_python(), self._modules, {}
        for name in earlier:
            del sys.modules[name]
        try:
            yield
        finally:
            sys.modules.update(earlier)
            self._modules = own

    def _in_python(self) -> dict[str, ModuleType]:
        """The upload's modules that have been imported, by their names."""
        paths = {str(self._root / file.name) for file in self.files}
        modules = list(sys.modules.items())
        return {
            name: each for name, each in modules if type(each) is ModuleType and vars(each).get("__file__") in paths
        }

    def _imported(self) -> list[File]:
        paths = {module.__file__ for module in self._in_python().values()}
        return [file for file in self.files if str(self._root / file.name) in paths]

    @cached_property
    def _definitions(self) -> dict[File, list[ast.ClassDef | ast.FunctionDef]]:
        return {file: list(_definitions_in(file)) for file in self.files}

    def find(self, name: str, module: str | None = None) -> Any | None:
        """The class or function that a model's file names: from the file in `code`, or from the one that defines it."""
        if (named := self.named_module()) and hasattr(named, name):
            return getattr(named, name)
        files = [file for file, nodes in self._definitions.items() if any(node.name == name for node in nodes)]
        files = [file for file in files if f"/{file.name}".endswith(f"/{str(module).replace('.', '/')}.py")] or files
        if len(files) > 1:
            message = f"Several files define {name}: {listed(file.name for file in files)}."
            suggestions = [{"code": file.name} for file in files]
            raise ModelkilnError("needs_options", message, "Name one in `code`.", suggested_options=suggestions)
        return getattr(self.module_of(files[0]), name) if files else None

    def classes_with(self, method: str) -> Iterator[tuple[str, type]]:
        """The classes of the file in `code`, or of each file with such a method, as `code` would name them."""

        def has_it(node: ast.AST) -> bool:
            return any(isinstance(each, ast.FunctionDef) and each.name == method for each in ast.walk(node))

        for file in (
            [self.named]
            if self.named
            else [file for file, nodes in self._definitions.items() if any(map(has_it, nodes))]
        ):
            module = self.module_of(file)
            for name, each in vars(module).items():
                if inspect.isclass(each) and each.__module__ == module.__name__ and hasattr(each, method):
                    yield f"{file.name}:{name}", each

    def target(self) -> tuple[Any, list[Any], dict[str, Any]]:
        """What `code` names after its colon, with the literal arguments that it gives, as in `Net(classes=3)`."""
        module = self.named_module()
        try:
            node = ast.parse(self.builder.strip(), mode="eval").body
            call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
            arguments = [ast.literal_eval(each) for each in call.args]
            keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
        except (SyntaxError, ValueError) as error:
            hint = 'Write it as "model.py:Net", or with plain values as "model.py:Net(classes=3)".'
            raise ModelkilnError(
                "invalid_options", f"The part of `code` after the colon cannot be read: {self.builder}", hint
            ) from error
        if not hasattr(module, name := ast.unparse(call.func)):
            raise unknown_name(name, [each for each in dir(module) if not each.startswith("_")], "class or function")
        return getattr(module, name), arguments, keywords


def python_files(found: FoundModel) -> list[File]:
    return [file for file in found.others if file.name.endswith(".py")]


def _statements_in(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):  # It is reported if the file is imported, and need not be the model's.
        return []


def _definitions_in(file: File) -> Iterator[ast.ClassDef | ast.FunctionDef]:
    return (node for node in _statements_in(file.path) if isinstance(node, ast.ClassDef | ast.FunctionDef))


def causes_of(error: BaseException) -> list[BaseException]:
    """An error, and then each that led to it."""
    chain = []
    while error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__ or error
    return chain


def code_error(error: BaseException, found: FoundModel, scratch: Path) -> ModelkilnError | None:
    """The error for the user, if this one or its cause arose in uploaded code, or is an import that it lacks."""
    chain = causes_of(error)
    places = [(each, place) for each in chain if (place := _place_of(each, python_files(found), scratch))]
    cause, (file, line) = places[-1] if places else (None, ("", 0))
    details: dict[str, Any] = {"file": file, "line": line} if places else {}
    missing = next((each for each in chain if isinstance(each, ModuleNotFoundError) and each.name), None)
    if missing and (cause is None or cause is missing):
        where = f"{file}, line {line}, imports" if places else f"{found.main.name} needs"
        message = f"{where} {missing.name}, which is neither in the upload nor installed."
        hint = "Upload that module's files too, or install its package where jobs run."
        return ModelkilnError("missing_files", message, hint, module=missing.name, **details)
    if cause is None:
        return None
    said = cause.msg if isinstance(cause, SyntaxError) else gist(cause)
    message = f"{file}, line {line}: {type(cause).__name__}: {said}"
    hint = "Correct that code, or the `inputs` that it gets. job.log has the whole traceback."
    return ModelkilnError("corrupt_model", message, hint, **details)


def _place_of(error: BaseException, files: list[File], scratch: Path) -> tuple[str, int] | None:
    """The innermost line of an uploaded file. transformers runs copies of them, so the end of a path decides."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    frames += [(error.filename or "", error.lineno or 0)] if isinstance(error, SyntaxError) else []
    for path, line in reversed(frames):
        namesakes = [file for file in files if PurePosixPath(file.name).name == Path(path).name]
        if namesakes and Path(path).is_relative_to(scratch):
            return max(namesakes, key=lambda file: path.endswith(f"/{file.name}") * len(file.name)).name, line
    return None
