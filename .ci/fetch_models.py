"""Download the real models of the slow tests, so that those can run offline."""

from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from jengine.io.hub import COMPANION_FILES, WEIGHT_FILES

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)

for name in MODELS:
    # The commit that the files come from, as transformers finds it. A mirror's index may name one that it lacks.
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    snapshot_download(name, revision=commit, allow_patterns=[*COMPANION_FILES, *WEIGHT_FILES])
