import dataclasses
import gc

import jax
import pytest
from _pytest import runner

import quick_compile

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    gc.set_threshold(50_000, 20, 20)  # Tracing makes many objects, and frequent collections slow it.
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_platforms", "cpu")  # The `gpu` tests run in processes of their own.
    if config.option.markexpr not in ("slow", "gpu"):  # Real models and GPU programs compile as they do for users.
        quick_compile.install()


def pytest_collection_finish():
    gc.freeze()  # No later collection need look at what the imports made.


def pytest_sessionfinish():
    gc.freeze()  # Or pytest would spend seconds on collecting JAX's caches.


def pytest_runtest_protocol(item, nextitem):
    return quick_compile.on_a_large_stack(runner.pytest_runtest_protocol, item, nextitem)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.option.markexpr != "gpu":
        pytest.skip("needs a GPU, and `pytest -m gpu`")


def pytest_runtest_makereport(call):
    if call.when == "call" and call.duration > 1:
        quick_compile.make_room()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A config and a chat tokenizer, without weights."""
    from support import TINY, write_config, write_tokenizer

    folder = write_config(tmp_path_factory.mktemp("tiny"), TINY)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def model(tiny_folder):
    """Its random weights are drawn once, because drawing them compiles a program for each shape and mesh."""
    import jengine
    from support import make_engine

    drawn = make_engine(jengine.load_model(tiny_folder, pretrained=False, dtype="float32"))
    return dataclasses.replace(drawn.model, preset=drawn.weights(drawn.init()))


@pytest.fixture(scope="session")
def engine(model):
    """One device and SGD at 0.1 without clipping, so that an update can be worked out by hand."""
    import optax

    from support import make_engine

    optimizer = optax.inject_hyperparams(optax.sgd)(0.1)
    return make_engine(model, optimizer, max_grad_norm=None, donate=False, microbatch_tokens=160)


@pytest.fixture(scope="session")
def state(engine):
    return engine.init()
