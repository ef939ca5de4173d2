"""Tinker's routes that make a sampler and sample from it."""

import asyncio
from typing import Any

import numpy as np

from jengine.server import messages, wire
from jengine.server.messages import parse
from jengine.server.prompts import Image, join_chunks
from jengine.server.records import Run, SamplerRecord, Saved
from jengine.server.refusal import Refusal
from jengine.server.routes_training import INFLIGHT, SNAPSHOT, Reply
from jengine.server.sampling import Generation
from jengine.server.service import Service
from jengine.server.snapshots import Weights

SAMPLE = "/sample/"  # In a request's id, between its sampler's and its `seq_id`.


async def create_sampling_session(service: Service, body: bytes) -> Reply:
    message = parse(messages.CreateSampler, body)
    session_id = service.hear(message.session_id)
    if message.base_model is not None:
        service.served.check_name(message.base_model)
    sampler_id = f"{session_id}:sample:{message.sampling_session_seq_id}"
    sampler = SamplerRecord(sampler_id, session_id, message.base_model or service.served.names[0])
    if message.model_path is not None:
        saved, _ = service.loadable(message.model_path)
        sampler = sampler._replace(path=message.model_path, saved=saved.time)
    service.records.add_sampler(sampler)
    return {"sampling_session_id": sampler_id}


async def get_sampler(service: Service, body: bytes, sampler_id: str) -> Reply:
    sampler = service.records.sampler(sampler_id)
    if sampler is None:
        _, owner = _unsaved(service, sampler_id)
        return {"sampler_id": sampler_id, "base_model": service.trainers[owner].run.base_model}
    return {"sampler_id": sampler_id, "base_model": sampler.base_model, "model_path": sampler.path}


def saved_weights(service: Service, saved: Saved, run: Run) -> Weights:
    return Weights(f"{saved.path}@{saved.time}", list(run.kind), str(service.checkpoints.folder(saved.path)))


def weights_of(service: Service, sampler_id: str) -> Weights | None:
    """None for the base."""
    if (sampler := service.records.sampler(sampler_id)) is None:
        return _unsaved(service, sampler_id)[0]
    if sampler.path is None:
        service.served.check_name(sampler.base_model)  # The server may have restarted with another.
        return None
    saved, run = service.loadable(sampler.path)
    if saved.time != sampler.saved:
        raise Refusal(f"{sampler.path} has been saved again since this sampler was made; make a new one")
    return saved_weights(service, saved, run)


def _unsaved(service: Service, sampler_id: str) -> tuple[Weights, str]:
    """The weights of a sampler that has no checkpoint, and the model that they are of."""
    follows = INFLIGHT in sampler_id
    model_id = sampler_id.rpartition(INFLIGHT if follows else SNAPSHOT)[0]
    if (weights := service.snapshots.find(model_id, None if follows else sampler_id)) is None:
        raise Refusal(
            f"the weights of the sampler {sampler_id!r:.200} are not held: a model keeps only the samplers that it "
            "used last, and none over a restart; for one that lasts, use save_weights_for_sampler",
            404,
        )
    return weights, model_id


async def asample(service: Service, body: bytes) -> Reply:
    message = parse(messages.Sample, body)
    request_id = f"{message.sampling_session_id}{SAMPLE}{message.seq_id}"
    session_id = service.hear(message.sampling_session_id)
    if request_id not in service.futures:
        generation = service.sampling.open(session_id, len(body), weights_of(service, message.sampling_session_id))
        chunks = [_as_chunk(chunk) for chunk in message.prompt.chunks]
        message.prompt.chunks.clear()  # As lists, the tokens take nine times the memory.
        task = service.futures.start(request_id, _sample(service, generation, message, chunks))
        task.add_done_callback(lambda _: service.sampling.close(generation))
    sequence_ids = [f"{request_id}/{number}" for number in range(message.num_samples)]
    return {"request_id": request_id, "sample_sequence_ids": sequence_ids}


async def cancel_future(service: Service, body: bytes) -> Reply:
    """Only samples, since later requests depend on a training request."""
    if SAMPLE in (request_id := parse(messages.OfRequest, body).request_id):
        service.futures.cancel(request_id)
    return {}


def _as_chunk(chunk: messages.Chunk) -> np.ndarray | Image:
    return np.array(chunk.tokens, np.int32) if chunk.data is None else Image(chunk.data, chunk.expected_tokens)


async def _sample(service: Service, generation: Generation, message: messages.Sample, chunks: list[Any]) -> bytes:
    served, params, n = service.served, message.sampling_params, message.num_samples
    if any(isinstance(chunk, Image) for chunk in chunks):
        prompt = await asyncio.to_thread(join_chunks, chunks, served.renderer, served.max_length)
    else:
        prompt = join_chunks(chunks, served.renderer, served.max_length)
    top, prompt_top = message.topk_sample_logprobs, message.topk_prompt_logprobs
    settings = served.settings(params, len(prompt.ids), n, max(top, prompt_top))
    stops = [params.stop] if isinstance(params.stop, str) else params.stop
    # The model's own end token also stops a sample, unless the list is empty.
    stop_tokens = [] if stops == [] else [*served.stop_tokens, *(x for x in stops or () if isinstance(x, int))]
    settings |= {"stop_tokens": stop_tokens, "stop_strings": [x for x in stops or () if isinstance(x, str)]}
    service.sampling.start(
        generation, prompt, n, prompt_logprobs=bool(message.prompt_logprobs or prompt_top), **settings
    )
    try:
        completions = await generation.result()
    except Refusal:
        if service.stopping:  # With no result, the SDK sends the request again once the server is back.
            raise asyncio.CancelledError from None
        raise
    return wire.sample_result(completions, top, prompt_top, message.prompt_logprobs_last_n)
