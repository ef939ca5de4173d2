"""Load an exported folder in transformers, and print its loss on a sentence. It needs PyTorch, and not jengine."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(folder: str) -> None:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, local_files_only=True)
    if faults := {kind: names for kind, names in report.items() if names}:
        sys.exit(f"transformers reports {faults}")
    ids = AutoTokenizer.from_pretrained(folder)("She has 3 boxes of 4 apples.", return_tensors="pt").input_ids
    with torch.no_grad():
        loss = model(ids, labels=ids).loss
    if not loss.isfinite():
        sys.exit(f"the loss is {loss}")
    print(json.dumps({"export_loss": round(loss.item(), 4)}))


if __name__ == "__main__":
    main(sys.argv[1])
