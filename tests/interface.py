"""Print, as JSON, the interface of whichever Modelkiln is on the path: sections of facts, each with a value.

A fact must keep its value in every later version. So a set that may grow is one fact for each member, and a set that
may not is one fact that lists them all. To record a release:

    mkdir release && git archive COMMIT | tar -x -C release
    PYTHONPATH=release python -P tests/interface.py > tests/released_COMMIT.json
"""

import dataclasses
import inspect
import json

import typer
from fastapi.routing import iter_route_contexts
from pydantic_core import to_jsonable_python

import modelkiln
from app.main import app as api
from modelkiln.cli.main import app as command_line
from modelkiln.service.settings import Settings

EXISTS = True
# `convert` takes these of tf2onnx's flags without declaring them.
UNDECLARED_FLAGS = ("--large_model", "--fold_const", "--use_default=x", "--verbose", "-v", "-vv", "--debug")


def alternatives(schema, document):
    """The branches of a JSON schema, with references followed."""
    if "$ref" in schema:
        definitions = document.get("$defs") or document["components"]["schemas"]
        return alternatives(definitions[schema["$ref"].rpartition("/")[2]], document)
    branches = schema.get("anyOf") or schema.get("oneOf")
    return [each for branch in branches for each in alternatives(branch, document)] if branches else [schema]


def fields(path, schema, document):
    """A value and all that is nested in it, by path. Class names are left out, since no client sees them."""
    branches = alternatives(schema, document)
    if any(branch.get("title") == "Job" for branch in branches) and path != "Job":
        yield path, schema, [{"type": "Job"}]  # Many routes give a job, which is described once.
        return
    yield path, schema, branches
    for branch in branches:
        nested = {f"{path}.{name}": field for name, field in branch.get("properties", {}).items()}
        values = next(iter(branch.get("patternProperties", {}).values()), branch.get("additionalProperties"))
        for inner_path, inner in (nested | {f"{path}[]": branch.get("items"), f"{path}.*": values}).items():
            if isinstance(inner, dict):
                yield from fields(inner_path, inner, document)


def types(branches):
    return sorted({branch.get("type", "any") for branch in branches})


def choices(branches):
    return [value for each in branches for value in each.get("enum", [each["const"]] if "const" in each else [])]


def accepted(path, schema, document):
    """What a caller may send. It may widen, but no default may change and nothing may become required."""
    for name, field, branches in fields(path, schema, document):
        yield from ((f"{name} takes {kind}", EXISTS) for kind in types(branches))
        yield from ((f"{name} takes {value!r}", EXISTS) for value in choices(branches))
        objects = [branch for branch in branches if "properties" in branch]
        if objects:
            yield f"{name} requires", sorted(key for branch in objects for key in branch.get("required", []))
        if objects and isinstance(field.get("default"), dict):
            yield from ((f"{name} default for {key}", value) for key, value in field["default"].items())
        elif "default" in field:
            yield f"{name} default", field["default"]


def answered(path, schema, document):
    """What a client may receive. A field that gains a type, such as null, breaks it."""
    return ((name, types(branches)) for name, _, branches in fields(path, schema, document))


def routes():
    for route in iter_route_contexts(api.routes):
        yield from ((f"{method} {route.path}", EXISTS) for method in sorted(route.methods or ()))
    document = api.openapi()
    yield from answered("Job", document["components"]["schemas"]["Job"], document)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield from operation_facts(f"{method.upper()} {path}", operation, document)


def operation_facts(route, operation, document):
    parameters = {f"{each['in']} {each['name']}": each for each in operation.get("parameters", [])}
    yield f"{route} id", operation["operationId"]
    yield f"{route} requires", sorted(name for name, parameter in parameters.items() if parameter["required"])
    for name, parameter in parameters.items():
        yield from accepted(f"{route} {name}", parameter["schema"], document)
    for media_type, body in operation.get("requestBody", {}).get("content", {}).items():
        yield from accepted(f"{route} {media_type}", body["schema"], document)
    for status, response in operation["responses"].items():
        yield f"{route} {status}", EXISTS
        for media_type, body in response.get("content", {}).items():
            name = "Problem" if media_type == "application/problem+json" else f"{route} {status} {media_type}"
            yield from answered(name, body.get("schema", {}), document)


def closed_sets():
    """The client parses jobs, with their reports and failures, strictly: a value that it does not know is an error."""
    document = modelkiln.Job.model_json_schema()
    for name, _, branches in fields("Job", document, document):
        if values := choices(branches):
            yield name, sorted(values)


def options():
    document = modelkiln.Options.model_json_schema()
    return accepted("options", document, document)


def commands():
    group = typer.main.get_command(command_line)
    for name, command in group.commands.items():
        yield f"{name} requires", [parameter.opts[0] for parameter in command.params if parameter.required]
        for parameter in command.params:
            takes = "nothing" if getattr(parameter, "is_flag", False) else "many" if parameter.nargs < 0 else "one"
            for flag in parameter.opts:
                yield f"{name} {flag}", {"takes": takes, "default": to_jsonable_python(parameter.default)}
    for flag in UNDECLARED_FLAGS:
        try:
            group.commands["convert"].make_context("convert", [flag])
        except Exception:  # Typer's usage errors have no public base class.
            continue
        yield f"convert {flag}", EXISTS


def settings():
    for name, field in Settings.model_fields.items():
        variable = field.validation_alias or Settings.model_config["env_prefix"] + name
        yield variable.upper(), to_jsonable_python(field.get_default(call_default_factory=True))


def signature(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    yield f"{name} requires", [each.name for each in parameters if each.default is each.empty]
    for position, parameter in enumerate(parameters):
        fact = {} if parameter.kind is parameter.KEYWORD_ONLY else {"position": position}
        if parameter.default is not parameter.empty:
            fact["default"] = "a function" if callable(parameter.default) else parameter.default
        yield f"{name}({parameter.name})", fact


def python_names():
    for name in modelkiln.__all__:
        value = getattr(modelkiln, name)
        yield name, "class" if inspect.isclass(value) else "function"
        if inspect.isclass(value) and issubclass(value, Exception):
            bases = (base.__name__ for base in value.__mro__[1:] if base.__name__ in (*modelkiln.__all__, "Exception"))
            yield from ((f"{name} is a {base}", EXISTS) for base in bases)
    yield from signature("convert", modelkiln.convert)
    yield from signature("Client", modelkiln.Client)
    for name, method in inspect.getmembers(modelkiln.Client, inspect.isfunction):
        if name in ("__enter__", "__exit__"):
            yield f"Client.{name}", EXISTS
        elif not name.startswith("_"):
            yield from signature(f"Client.{name}", method)
    error = modelkiln.ConversionFailed(modelkiln.Failure(code="busy", message="", hint=""))
    attributes = {
        "Conversion": [*(field.name for field in dataclasses.fields(modelkiln.Conversion)), *dir(modelkiln.Conversion)],
        "ConversionFailed": vars(error),
        "ModelkilnError": vars(modelkiln.ModelkilnError("busy", "", "")),
    }
    for owner, names in attributes.items():
        yield from ((f"{owner}.{name}", EXISTS) for name in names if not name.startswith("_"))


if __name__ == "__main__":
    sections = []
    for section in (routes, closed_sets, options, commands, settings, python_names):
        facts = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in dict(section()).items())
        sections.append(f' "{section.__name__}": {{\n{facts}\n }}')  # One fact to a line, so that it can be searched.
    print("{\n" + ",\n".join(sections) + "\n}")
