"""Print the API reference, built from the docstrings."""

import inspect
import re

import lodtensor as lt
from lodtensor.interop.model import Model

INTERNAL = {"adopt", "apply", "assign_rows", "cell", "options", "owning", "shapes", "weights"}


def signature(function):
    """With no annotations, which would crowd the page, and no `self`."""
    if isinstance(function, type) and issubclass(function, Warning):
        return ""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(inspect.Signature([p for p in parameters if p.name not in ("self", "cls")]))
    return re.sub(r"<class '(\w+\.)?(\w+)'>", r"\2", re.sub(r"<object .*?>", "...", text))


def prose(value):
    """A docstring as Markdown, with its example fenced."""
    text, prompt, example = inspect.cleandoc(value.__doc__ or "").partition(">>>")
    if "inputs: 'Sequence[str]'" in text:
        return ""  # what a dataclass writes for itself
    return text.strip() + (f"\n\n```pycon\n{prompt}{example}\n```" if prompt else "")


def members(kind):
    for name in vars(kind):
        member = getattr(kind, name)
        is_public = name == "__call__" or not (name.startswith("_") or name in INTERNAL)
        if is_public and (callable(member) or isinstance(member, property)):
            call = "" if isinstance(member, property) else signature(member)
            if member.__doc__:
                summary = " ".join(prose(member).partition("```")[0].split())
                yield f"- `{name}{call}`: {summary}"


def entry(name, value):
    is_op = isinstance(value, type) and issubclass(value, lt.Op) and value is not lt.Op
    call = f"({', '.join(value.attribute_names)})" if is_op else signature(value)
    listed = members(value) if isinstance(value, type) and not is_op else ()
    parts = f"### {name}", f"`{name}{call}`", prose(value), "\n".join(listed)
    return "\n\n".join(filter(None, parts))


def section_of(value):
    if isinstance(value, type) and issubclass(value, lt.Op | lt.Scope | lt.Program | tuple):
        return "The graph interface"
    if ".ops.sequence" in value.__module__:
        return "Sequence ops"
    is_op = ".ops." in value.__module__ or value.__module__.endswith(("nn.functions", "nn.losses"))
    return "Dense and row-wise ops" if is_op else "Tensors, cells, gradients and files"


def public(module):
    names = sorted(vars(module), key=str.lower)
    return {n: v for n in names if n[0] != "_" and callable(v := getattr(module, n))}


def reference():
    sections = {
        "Tensors, cells, gradients and files": [],
        "Layers and optimizers": [entry(f"lt.nn.{n}", v) for n, v in public(lt.nn).items()],
        "Sequence ops": [],
        "Dense and row-wise ops": [],
        "The graph interface": [],
    }
    for name, value in public(lt).items():
        sections[section_of(value)].append(entry(f"lt.{name}", value))
    sections["Tensors, cells, gradients and files"].append(entry("Model", Model))
    linalg = [entry(f"lt.linalg.{name}", getattr(lt.linalg, name)) for name in lt.linalg.__all__]
    sections["Dense and row-wise ops"] += linalg
    parts = ["# API reference", "`make docs` builds this page from the docstrings."]
    for title, entries in sections.items():
        parts += [f"## {title}", *entries]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
