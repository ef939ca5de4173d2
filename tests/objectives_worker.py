"""One of two processes that make several runs, one after another."""

import json
import os
import sys

import jengine

if __name__ == "__main__":
    folder, runs, address, own = sys.argv[1:]
    os.chdir(folder)
    jengine.initialize_distributed(address, 2, int(own))
    for settings in json.loads(runs):
        jengine.train(settings)
