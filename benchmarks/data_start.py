"""Time and memory from the start of `jengine.train` to its first step, on files of 100,000 and 1,000,000 rows.

python benchmarks/data_start.py [FORMAT ...]
"""

import csv
import gzip
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jengine.io.hub import locate

FORMATS = ("jsonl", "jsonl.gz", "json", "csv", "parquet")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# So small that the data's part shows.
MODEL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
RUN = """
import json, logging, os, re, sys, time

start = float(sys.argv[1])
figures = {}

class Watch(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("training on"):
            figures["seconds_to_start"] = round(time.time() - start, 1)

def stop(info):
    figures["seconds_to_end_of_step_1"] = round(time.time() - start, 1)
    figures["cpu_seconds"] = round(time.process_time(), 1)
    figures["peak_megabytes"] = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 // 10**6
    print(json.dumps(figures), flush=True)
    os._exit(0)

logging.getLogger("jengine").addHandler(Watch())
logging.getLogger("jengine").setLevel(logging.INFO)
logging.getLogger("jengine").propagate = False
sys.modules["torch"] = None  # jengine does not install it, and transformers imports it where it is found.
import jengine

jengine.train(json.loads(sys.argv[2]), hooks=[stop])
"""


def rows(count: int) -> Iterator[dict[str, str]]:
    """About 550 bytes each, as in GSM8K."""
    rng, words = random.Random(0), ["apples", "Maria", "buys", "each", "week,", "and", "then", "sells", "half", "of"]
    texts = [" ".join(rng.choices(words, k=rng.randrange(20, 80))) for _ in range(1000)]
    return ({"question": f"{n}: {rng.choice(texts)}?", "answer": f"{rng.choice(texts)}\n= {n}"} for n in range(count))


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(rows(count))), path)
        return
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows(itertools.chain([("question", "answer")], map(dict.values, rows(count))))
        elif path.suffix == ".json":
            file.writelines(f"{',' if n else '['}\n{json.dumps(row)}" for n, row in enumerate(rows(count)))
            file.write("\n]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def main() -> None:
    for suffix, count in itertools.product(sys.argv[1:] or FORMATS, (100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as name:
            folder, path = Path(name), Path(name, f"rows.{suffix}")
            for file in locate(TOKENIZER).glob("tokenizer*"):
                shutil.copy(file, folder)
            (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 49152, **MODEL}))
            write(path, count)
            config = {
                "model.name": name,
                "model.pretrained": False,
                "data.train": str(path),
                "output_dir": f"{name}/run",
            }
            command = [sys.executable, "-c", RUN, str(time.time()), json.dumps(config)]
            figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            print(json.dumps({"format": suffix, "rows": count, **figures}), flush=True)


if __name__ == "__main__":
    main()
