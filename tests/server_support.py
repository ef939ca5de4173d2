"""A real `jengine serve` process on 127.0.0.1, and Tinker's SDK pointed at it."""

import os
import signal
import time

import httpx
import numpy as np

import children
import jengine
from support import VOCAB, make_engine

KEY = "tml-test"
# Without an address, the SDK would call the hosted service. Every client here is also given its server's.
os.environ.update(TINKER_BASE_URL="http://127.0.0.1:9", TINKER_API_KEY=KEY, TINKER_TELEMETRY="0")

import tinker  # noqa: E402


class Server:
    def __init__(self, model, home, *settings, devices=1, processes=1, variables=None):
        self.model, self.home, self.state = str(model), home, home / "state"
        self.url = f"http://127.0.0.1:{children.free_port()}"
        self.http = httpx.Client(base_url=self.url, headers={"X-API-Key": KEY}, timeout=60, trust_env=False)
        self._settings, self._devices, self._processes = settings, devices, processes
        self._variables = {"JENGINE_API_KEY": KEY, "XDG_CACHE_HOME": str(home)} | (variables or {})
        self.job = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        words = ["-m", "jengine", "serve", self.model, "--port", self.url.rpartition(":")[2], "--state-dir", self.state]
        launch = ["--coordinator-address", f"127.0.0.1:{children.free_port()}", "--num-processes", self._processes]
        for own in range(self._processes):
            flags = [*launch, "--process-id", own] if self._processes > 1 else []
            log = self.home / f"{own}.log"
            self.job.append(children.start([*words, *self._settings, *flags], log, self._variables, self._devices))
        wait_until(self._is_up)

    def _is_up(self):
        assert all(child.is_alive() for child in self.job), self.log
        try:
            return httpx.get(f"{self.url}/api/v1/healthz", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def kill(self):
        for child in self.job:
            child.kill()
        children.statuses(self.job)
        self.job = []

    def terminate(self, process=0):
        """The exit statuses."""
        os.kill(self.job[process].pid, signal.SIGTERM)
        statuses, self.job = children.statuses(self.job), []
        return statuses

    @property
    def log(self):
        return "\n".join(path.read_text() for path in sorted(self.home.glob("*.log")))

    def service(self):
        return tinker.ServiceClient(base_url=self.url, api_key=KEY)

    def rest(self):
        return tinker.RestClient(base_url=self.url, api_key=KEY)

    def post(self, route, **body):
        return self.http.post(f"/api/v1/{route}", json=body)

    def result(self, accepted):
        assert accepted.is_success, accepted.text
        while (answer := self.post("retrieve_future", request_id=accepted.json()["request_id"])).status_code == 408:
            pass
        return answer

    def folder(self, path):
        return self.state / "checkpoints" / path.removeprefix("tinker://")


def wait_until(condition):
    deadline = time.monotonic() + children.PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def tinker_datum(tokens, **inputs):
    """It predicts each token from those before it, unless `inputs` has other targets."""
    tokens = np.asarray(tokens)
    arrays = {name: np.asarray(x, np.float32) for name, x in inputs.items()}
    arrays["target_tokens"] = np.asarray(inputs.get("target_tokens", tokens[1:]), np.int64)
    return tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1].tolist()), arrays)


def texts(seed, lengths=(9, 1, 23)):
    rng = np.random.default_rng(seed)
    return [rng.integers(VOCAB, size=length + 1) for length in lengths]


def supervised(seed, lengths=(9, 1, 23)):
    rng = np.random.default_rng(seed)
    return [tinker_datum(x, weights=rng.random(len(x) - 1)) for x in texts(seed, lengths)]


def as_jengine(data):
    inputs = ({name: x.to_numpy() for name, x in one.loss_fn_inputs.items()} for one in data)
    return [jengine.Datum({"input_ids": one.model_input.to_ints()}, x) for one, x in zip(data, inputs, strict=True)]


def logprobs_of(result):
    return dict(enumerate(output["logprobs"].to_numpy() for output in result.loss_fn_outputs))


def train(client, seed, rate=0.02, **adam):
    passed = client.forward_backward(supervised(seed), "cross_entropy")
    stepped = client.optim_step(tinker.AdamParams(learning_rate=rate, **adam))
    return passed.result(), stepped.result()


def engine_like(folder, rank, optimizer=None, *, experts=False, **settings):
    """What a client of this rank trains, with the SDK's default targets."""
    lora = jengine.Lora(rank, 32, ["all-linear", "lm_head"], experts) if rank else None
    return make_engine(jengine.load_model(folder, lora=lora), optimizer, **settings)
