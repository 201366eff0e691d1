"""How a loaded model was compiled."""

import re


def assert_one_native_call(model, feeds):
    (line,) = re.findall("^Runs as: (.*)", model.explain(feeds), re.MULTILINE)
    assert re.fullmatch(r"native \[[^]]*\]", line), line


def count_traces(model):
    return sum(map(len, model.network.dispatcher.traces.kept.values()))
