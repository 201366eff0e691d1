"""`export`: a traced function with its weights, as a model that needs none of your code."""

from collections.abc import Callable, Mapping

from lodtensor.compiler.survey import Survey
from lodtensor.core import tree
from lodtensor.core.context import isolated
from lodtensor.core.forms import Tree
from lodtensor.core.graph import Recorder, general_spec
from lodtensor.core.parameter import Parameter
from lodtensor.core.program import Program
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Shape, Spec, TensorLike, as_tensor
from lodtensor.interop.files import programs
from lodtensor.interop.files.binding import call_by_names
from lodtensor.interop.files.container import PathLike, Reader, Writer, replacing
from lodtensor.interop.model import Model, Network, conformed

# A graph's values may be this much larger than all its weights before it is taken for damaged.
SPARE_ELEMENTS = 2**24


def _free_spec(example: LoDTensor) -> Spec:
    """Only the width of real features is part of a dense input's type."""
    spec = general_spec(example)
    if spec.levels or not spec.shape:
        return spec
    width = spec.shape[-1] if spec.dtype.kind == "f" and len(spec.shape) > 1 else None
    return spec._replace(shape=(*[None] * (len(spec.shape) - 1), width))


@isolated
def export(path: PathLike, function: Callable[..., Tree], /, **examples: TensorLike) -> None:
    """Trace `function` on named example inputs, and write it with all that it captures.

    `load_model` opens the file. It runs on any batch and lengths; its outputs are the tensors
    that the function returns, in order. Of a dense real input, the last axis keeps its size.
    An example goes to the parameter of its name, or if there is none, to the one at its position.
    """
    survey = Survey([function])
    generators = survey.generators
    generators.may_seed |= survey.is_opaque
    with Recorder() as trace:
        feeds = {name: trace.input(_free_spec(as_tensor(x))) for name, x in examples.items()}
        outputs, structure = tree.flatten(
            generators.listening(lambda: call_by_names(function, feeds))
        )
        program = trace.program(list(feeds.values()), list(map(as_tensor, outputs)))
    if generators.have_moved() or generators.has_seeded:
        raise TypeError(
            "export: the function draws random numbers in Python, and the file would repeat this "
            "one draw. Pass the draws as an input."
        )
    if not outputs:
        raise ValueError("export: the function returns no tensor.")
    fetches = [name or "output" for name in tree.paths(structure)]
    if len(set(fetches)) < len(fetches):
        raise ValueError(f"export: the outputs need different names, but have {fetches}.")
    graph, writer = programs.describe(program), Writer()
    captured = zip(program.inputs[len(feeds) :], trace.captured, strict=True)
    content = {
        "feeds": list(feeds),
        "examples": {name: as_tensor(x).shape for name, x in examples.items()},
        "fetches": fetches,
        "weights": [writer.add(name, value) for name, value in captured],
        "graph": graph,
    }
    with replacing(path) as draft:
        writer.write(draft, "model", content)
        try:
            load_export(draft)
        except ValueError as error:
            raise ValueError(
                f"export: nothing was written, since load_model would refuse the file: "
                f"{error.__cause__ or error}"
            ) from error


class Exported(Network):
    def __init__(
        self, program: Program, feeds: list[str], fetches: list[str], examples: Mapping[str, Shape]
    ) -> None:
        self.examples = {name: tuple(shape) for name, shape in examples.items()}
        self.program, self.feeds, self.fetches = program, tuple(feeds), tuple(fetches)
        self.specs = dict(zip(feeds, filter(None, program.input_outlines), strict=False))
        self.variables = {name: name for name in program.specs}
        self.variables |= zip(fetches, program.outputs, strict=True)

    def feed_spec(self, name: str) -> Spec:
        return self.specs[name]

    def example_spec(self, name: str) -> Spec:
        spec = self.specs[name]
        return spec._replace(shape=self.examples.get(name, spec.shape))

    def checked(self, name: str, value: TensorLike) -> LoDTensor:
        return conformed(name, value, self.specs[name])

    def evaluate(
        self,
        weights: Mapping[str, LoDTensor],
        feeds: Mapping[str, LoDTensor],
        fetch: tuple[str, ...],
    ) -> list[LoDTensor]:
        if unknown := [name for name in fetch if name not in self.variables]:
            raise ValueError(f"The model has no variable {unknown}; it fetches {self.fetches}.")
        outputs = [self.variables[name] for name in fetch]
        return Program(self.program.ops, self.program.inputs, outputs)(
            *feeds.values(), *weights.values()
        )


def load_export(path: PathLike) -> Model:
    reader = Reader(path, "model")
    with reader.blaming_the_file():
        content, size = reader.content, sum(each.size for each in reader.arrays.values())
        program = programs.read(content["graph"], size + SPARE_ELEMENTS)
        feeds, weights = list(map(str, content["feeds"])), {}
        for name, each in zip(program.inputs[len(feeds) :], content["weights"], strict=True):
            value, spec = as_tensor(reader.tensor(each)), program.specs[name]
            if not shapes_agree(value.shape, spec.shape) or value.dtype != spec.dtype:
                raise ValueError(f"the weight {name} is {value.spec}, but the graph needs {spec}.")
            weights[name] = value if value.levels or value.is_parameter else Parameter(value)
        fetches, examples = list(map(str, content["fetches"])), content.get("examples", {})
        return Model(Exported(program, feeds, fetches, examples), weights)  # type: ignore[arg-type]
