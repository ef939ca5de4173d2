"""Tinker's routes that create a model, train it and save it."""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from jengine.server import messages
from jengine.server.kinds import Kind
from jengine.server.messages import parse
from jengine.server.paths import SAMPLER, TRAINING, TinkerPath
from jengine.server.records import Run
from jengine.server.refusal import Refusal
from jengine.server.served import folded
from jengine.server.service import Service
from jengine.server.trainer import Trainer, request_id

logger = logging.getLogger(__name__)
Reply = dict[str, Any]
Step = Callable[[Service, Trainer, bytes], Awaitable[bytes | Reply]]
INFLIGHT, SNAPSHOT = ":inflight:", ":snapshot:"  # In a sampler's id, between its model's and a number.


async def create_model(service: Service, body: bytes) -> Reply:
    message = parse(messages.CreateModel, body)
    lora, kind = message.lora_config, Kind(0)
    if lora.rank:
        kind = Kind(lora.rank, float(service.config.lora.alpha), lora.train_attn, lora.train_mlp, lora.train_unembed)
    elif not (lora.train_attn and lora.train_mlp and lora.train_unembed):
        raise Refusal("rank 0 trains all weights; to keep some as they are, start the server with model.freeze")
    seed = secrets.randbits(32) if lora.seed is None else folded(lora.seed)
    source = {"seed": seed, "folder": None, "with_optimizer": False}
    return _create(service, message, message.base_model, kind, source, {})


async def load_weights(service: Service, body: bytes) -> Reply:
    message = parse(messages.LoadWeights, body)
    saved, run = service.loadable(message.path)
    if message.optimizer and saved.path.type == SAMPLER:
        raise Refusal(f"{saved.path} holds no optimizer state; use create_training_client_from_state")
    source = {"seed": 0, "folder": str(service.checkpoints.folder(saved.path)), "with_optimizer": message.optimizer}
    return _create(service, message, message.base_model or run.base_model, run.kind, source, {"path": message.path})


def _create(
    service: Service, message: messages.NewModel, base_model: str, kind: Kind, source: Reply, reply: Reply
) -> Reply:
    if (session_id := service.hear(message.session_id)) != message.session_id:
        raise Refusal(f"there is no session {message.session_id!r}", 404)
    model_id = f"{session_id}:train:{message.model_seq_id}"
    accepted = {"request_id": request_id(model_id, 0), "model_id": model_id}
    if accepted["request_id"] in service.futures:
        return accepted
    if model_id in service.trainers or service.records.run(model_id):
        raise Refusal(f"model_seq_id {message.model_seq_id} of this session has been used")
    service.served.check_name(base_model)
    _check_room(service, kind)
    run = Run(model_id, session_id, base_model, kind, message.user_metadata or {}, time.time())
    trainer = Trainer(run, service.futures)

    async def create() -> Reply:
        try:
            service.records.add_run(run)
            await service.device.call("create", model_id=model_id, kind=list(kind), **source)
        except Exception:
            trainer.abandon("the model could not be created")
            raise
        return reply | {"model_id": model_id}

    service.trainers[model_id] = trainer
    service.turns.lanes.append(trainer)
    trainer.submit(0, create, size=0, needs_disk=source["folder"] is not None)
    service.tidy()  # So that the Worker is told again when this model ends, however soon.
    service.turns.advance()
    return accepted


def _check_room(service: Service, kind: Kind) -> None:
    serve = service.config.serve
    if kind.rank > serve.max_rank:
        raise Refusal(f"rank: expected at most {serve.max_rank}, which is serve.max_rank, got {kind.rank}")
    service.tidy()
    others = [trainer.run.kind for trainer in service.trainers.values()]
    way_out = f"close its ServiceClient, or wait {serve.session_minutes:g} minutes after its program has ended"
    if len(others) >= serve.max_clients:
        raise Refusal(f"{len(others)} training clients are open, which is serve.max_clients; to free one, {way_out}")
    if not kind.rank and kind in others:
        raise Refusal(f"another client trains all weights, which only one may; to free it, {way_out}")


async def get_info(service: Service, body: bytes) -> Reply:
    run, model = service.trainer(parse(messages.OfModel, body).model_id).run, service.served.model
    tokenizer = service.config.model.tokenizer or model.origin
    about = {"model_name": run.base_model, "tokenizer_id": tokenizer, "arch": model.config["model_type"]}
    return {"model_id": run.id, "model_name": run.base_model, "model_data": about, **lora_fields(run.kind)}


def lora_fields(kind: Kind) -> Reply:
    return {"is_lora": kind.rank > 0, "lora_rank": kind.rank or None}


def in_sequence(step: Step, read: Callable[[bytes], bytes | Reply] = bytes) -> Callable[..., Awaitable[Reply]]:
    """The route that queues `step`, unless that `seq_id` has come before. `read` gives a body as JSON or as a dict."""

    async def route(service: Service, body: bytes) -> Reply:
        message = parse(messages.InSequence, read(body))
        accepted = {"request_id": request_id(message.model_id, message.seq_id), "model_id": message.model_id}
        if accepted["request_id"] not in service.futures:
            trainer = service.trainer(message.model_id)
            needs_disk = step is save_weights or message.path is not None
            trainer.submit(message.seq_id, lambda: step(service, trainer, body), len(body), needs_disk=needs_disk)
            service.turns.advance()
        return accepted

    return route


async def forward_backward(service: Service, trainer: Trainer, body: bytes) -> bytes:
    return await service.device.call("forward_backward", model_id=trainer.run.id, body=body)


async def optim_step(service: Service, trainer: Trainer, body: bytes) -> Reply:
    given = parse(messages.OptimStep, body).adam_params
    adam = given.model_dump(include={"learning_rate", "beta1", "beta2", "eps", "weight_decay"})
    clip = given.grad_clip_norm if given.grad_clip_norm > 0 else None
    metrics = await service.device.call("optim_step", model_id=trainer.run.id, adam=adam, max_grad_norm=clip)
    if metrics["skipped"]:
        logger.warning("%s: a step was skipped, as it had no gradient, or one that is not finite", trainer.run.id)
    return {"metrics": metrics}


async def save_weights(service: Service, trainer: Trainer, body: bytes) -> Reply:
    message = parse(messages.SaveWeights, body)
    return await _save(service, trainer, message, TRAINING, overwrite=message.overwrite)


async def save_weights_for_sampler(service: Service, trainer: Trainer, body: bytes) -> Reply:
    message, model_id = parse(messages.SaveForSampler, body), trainer.run.id
    if message.path is not None:
        return await _save(service, trainer, message, SAMPLER, overwrite=False)
    inflight = message.kind == "inflight"
    name = f"{model_id}{INFLIGHT if inflight else SNAPSHOT}{message.seq_id}"
    with service.snapshots.making(model_id, name):
        size = await service.device.call("snapshot", model_id=model_id, name=name)
        service.snapshots.add(model_id, name, size, inflight=inflight)
    service.tidy()
    return {"sampling_session_id": name}


async def save_weights_external(service: Service, trainer: Trainer, body: bytes) -> Reply:
    raise Refusal("save_weights_external is not supported; on the server, run `jengine export tinker://... FOLDER`")


async def _save(service: Service, trainer: Trainer, message: messages.Save, type_: str, *, overwrite: bool) -> Reply:
    path = TinkerPath.named(trainer.run.id, type_, str(message.seq_id) if message.path is None else message.path)
    await service.checkpoints.save(path, message.ttl_seconds, message.user_metadata or {}, overwrite=overwrite)
    return {"path": str(path)}
