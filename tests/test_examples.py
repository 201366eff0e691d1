"""The scripts in examples/, and every block of Python in the manual."""

import doctest
import importlib
import pkgutil
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import lodtensor as lt
from docs import build_api
from examples import attention_decoder, dask_scoring, documents, japanese_vowels, kalman, lac

ROOT = Path(__file__).parent.parent


def test_the_hierarchical_model_learns():
    assert documents.main() > 0.9


def test_the_attention_decoder_learns():
    assert attention_decoder.main() > 0.9


def test_the_kalman_filter_finds_the_noise_of_its_data():
    assert kalman.main() == pytest.approx(kalman.TRUTH, rel=0.05)


def test_dask_gives_the_same_scores():
    assert dask_scoring.main() < 1e-5


def test_the_classifier_reads_its_format_and_learns(tmp_path, rng, capsys):
    for part in ("TRAIN", "TEST"):
        lines = ["#made up", "@data"]
        for label in list(range(9)) * 3:
            series = rng.normal(size=(12, rng.integers(7, 29))) / 9 + np.eye(12)[label, :, None]
            lines.append(":".join([*(",".join(map(str, row)) for row in series), str(label + 1)]))
        (tmp_path / f"JapaneseVowels_{part}.ts").write_text("\r\n".join(lines))
    japanese_vowels.main(tmp_path, compare=True)
    assert capsys.readouterr().out.count("100.0%") == 10


def test_lac_cuts_text_into_words_with_a_small_stand_in_model(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/paddle_models/bigru_crf", tmp_path / "model")
    files = {
        "word.dic": "0\t \n1\t天气\n2\t好\n3\tOOV\n4\tab\n5\t!\n",
        "tag.dic": "".join(f"{tag}\tn-B\n" for tag in range(20)),
        "q2b.dic": "\uff01\t!\n",
        "small_seg.dic": "天气 5\n很好 5\n",
    }
    (tmp_path / "conf").mkdir()
    for name, text in files.items():
        (tmp_path / "conf" / name).write_text(text, "utf-8")
    tagger = lac.Tagger(tmp_path)
    found = tagger(["天气很好 ab", ""])
    assert found == [[(word, "n") for word in ("天气", "很", "好", " ", "ab")], []]
    assert [tagger.id_of(token) for token in ("\uff01", "很")] == [5, 3]
    tagger.tags = {0: "n-B", 1: "v-I"}
    assert tagger.words("abc", [1, 0, 1]) == [("a", "v"), ("bc", "v")]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_of_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for block in blocks(page):
        exec(compile(block, page, "exec"), namespace)
    assert namespace.keys() - {"__name__", "__builtins__"}


def test_the_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == build_api.reference(), "run make docs"


def test_docstring_examples():
    names = [each.name for each in pkgutil.walk_packages(lt.__path__, "lodtensor.")]
    modules = [importlib.import_module(n) for n in names if not re.search("__main__|cuda", n)]
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    for module in modules:
        for example in finder.find(module, extraglobs={"np": np, "lt": lt}):
            runner.run(example)
    assert runner.failures == 0
    assert runner.tries > 30
