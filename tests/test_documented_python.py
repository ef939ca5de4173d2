"""The manual's Python runs, on tiny models in place of the Hub's. Its tables and links hold."""

import functools
import inspect
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import optax
import pytest

import jengine
from combinations import support_table
from image_support import write_model as write_vision_config
from jengine import testing
from jengine.io.tokenizer import load_tokenizer
from jengine_models.layers.config import DECODER_DEFAULTS
from resharding import write_model
from support import TINY, make_engine, make_mesh, write_tokenizer

ROOT = Path(__file__).parent.parent
PATHS = *ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks/README.md"
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in PATHS}
ADDING = "docs/adding-a-model.md"
TUTORIAL = "docs/tutorial.md"
TINKER = "docs/guides/tinker.md"  # test_server.py runs its Python.


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    text = write_tokenizer(write_model(tmp_path_factory.mktemp("text"), TINY | {"num_hidden_layers": 1}))
    vision = write_vision_config(tmp_path_factory.mktemp("vision"), "idefics3")
    write_model(vision, jengine.load_model(vision, pretrained=False).config)
    return {
        "HuggingFaceTB/SmolLM2-135M-Instruct": text,
        "Qwen/Qwen3-1.7B": text,
        "HuggingFaceTB/SmolVLM-256M-Instruct": vision,
    }


@pytest.mark.parametrize(
    "page", sorted(page for page in PAGES if blocks(page) and page not in (ADDING, TUTORIAL, TINKER))
)
def test_a_pages_python_runs(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jengine, "Engine", functools.partial(jengine.Engine, mesh=make_mesh()))
    code, names = "\n".join(blocks(page)), {}
    for name, folder in stand_ins.items():
        code = code.replace(name, str(folder))
    exec(code, names)
    assert isinstance(names["model"], jengine.Model) and ("optim_step" not in code or names["state"].step >= 1)


def test_the_optimizer_for_tinkers_users_has_tinkers_defaults():
    """Those of `AdamParams`: 1e-4, 0.9, 0.95, 1e-12 and no decay. The gradient is small enough for epsilon to count."""
    optimizer = eval(
        re.search(r"`(optax\.inject_hyperparams.*?)`", PAGES["docs/guides/other-engines.md"])[1], {"optax": optax}
    )
    weight = np.float32(100)
    _, moments = optimizer.update(np.float32(3e-12), optimizer.init(weight), weight)
    update, _ = optimizer.update(np.float32(0), moments, weight)
    mean, square = 0.9 * 0.1 * 3 / (1 - 0.9**2), 0.95 * 0.05 * 9 / (1 - 0.95**2)
    assert update == pytest.approx(-1e-4 * mean / (square**0.5 + 1), rel=1e-5)


def test_the_tutorials_python_loads_both_exports(stand_ins, tmp_path, monkeypatch):
    name, example = "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "examples/tool_calls"
    monkeypatch.chdir(tmp_path)
    shutil.copy(example / "request.json", tmp_path)
    engine = make_engine(jengine.load_model(stand_ins[name], lora=jengine.Lora()))
    state = engine.init()
    tokenizer = load_tokenizer(stand_ins[name], example / "template.jinja")
    jengine.export_model("runs/orders/model", engine, state, tokenizer=tokenizer)
    jengine.export_adapter("runs/orders/adapter", engine, state, tokenizer=tokenizer)
    names = {}
    exec(blocks(TUTORIAL)[0].replace(name, str(stand_ins[name])), names)
    # The prompt is the one that the page gives to `jengine chat`.
    system = re.search(r"--system '([^']+)'", PAGES[TUTORIAL])[1]
    turns = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nWhere is order 5150?<|im_end|>\n"
    assert tokenizer.decode(names["inputs"]["input_ids"][0]) == f"{turns}<|im_start|>assistant\n"
    assert len(names["tokens"]) > 0


@pytest.fixture
def outside_package(tmp_path, monkeypatch):
    """The page's package, as pip would leave it."""
    [(name, target)] = tomllib.loads(*blocks(ADDING, "toml"))["project"]["entry-points"]["jengine.models"].items()
    (about := tmp_path / "my_family-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: my-family\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(f"[jengine.models]\n{name} = {target}\n")
    (module := tmp_path / "my_family.py").write_text(blocks(ADDING)[0])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield module
    sys.modules.pop("my_family", None)
    shutil.rmtree(about)


@pytest.mark.meshes
def test_the_outside_family_passes_its_check(outside_package, monkeypatch, capsys):
    """On one of the meshes. JENGINE_EVERY_MESH=1 takes them all."""
    every_mesh, found = testing._every_mesh, []

    def meshes(model):
        found.extend(every_mesh(model))
        return found if "JENGINE_EVERY_MESH" in os.environ else [{"pipeline": 2, "context": 2}]

    monkeypatch.setattr(testing, "_every_mesh", meshes)
    exec(blocks(ADDING)[1], {})
    assert len({frozenset(mesh) for mesh in found}) == 17
    assert re.search("later one.*ministral against.*pipeline=2.*export.*LoRA.*sampling", capsys.readouterr().out, re.S)


def test_the_outside_family_fails_without_its_window(outside_package):
    outside_package.write_text(outside_package.read_text().replace("window=window", "window=None"))
    with pytest.raises(AssertionError, match=r"against the reference: Datum 2 differs .* first at \[20\]"):
        exec(blocks(ADDING)[1], {})


def test_the_support_table_is_the_list_that_the_combinations_are_drawn_from():
    assert f"\n{support_table()}\n\n" in PAGES["docs/reference/models.md"]


def entries(text):
    """The names that a page defines: by a heading, in a table's first column, or by a paragraph's opening signature."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    first_column = " ".join(re.findall(r"^\|([^|]+)\|", prose, re.M))
    return {
        *re.findall(r"^## ([A-Z]\w+?)s?$", prose, re.M),
        *re.findall(r"`(?:jengine\.)?(?:losses\.)?(\w+)[`(.]", first_column),
        *re.findall(r"\n\n`(?:jengine\.)?(\w+)\(", prose),
    }


def test_a_mention_is_not_an_entry():
    mentions = "\n\n`train` is how to train.\n\n| `key` | For `sample` |\n\n```python\n\n`apply(x)`\n```\n"
    assert entries(mentions) == {"key"}
    assert entries("## Datums\n\n`train(config)` runs.\n\n| `losses.ppo`, `dro` | |") == {
        "Datum",
        "train",
        "ppo",
        "dro",
    }


@pytest.mark.parametrize("name", sorted({*jengine.__all__, *jengine.losses.__all__} - {"losses"}))
def test_a_public_name_has_an_entry_in_the_reference(name):
    """A function's entry also names each argument, in its signature or in a table."""
    homes = [text for page, text in PAGES.items() if page.startswith("docs/reference/") and name in entries(text)]
    assert homes
    if name not in jengine.losses.__all__ and inspect.isfunction(function := getattr(jengine, name)):
        arguments = set(inspect.signature(function).parameters)
        assert any(
            arguments <= {*re.findall(r"\w+", signature), *entries(text)}
            for text in homes
            for signature in re.findall(rf"`(?:jengine\.)?{name}\(([^`]*)", text)
        )


def test_the_page_on_adding_a_model_names_every_decoder_default():
    assert [key for key in DECODER_DEFAULTS if f"`{key}`" not in PAGES[ADDING]] == []


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], file
