"""Tinker's routes for sessions, and for listing and deleting what is stored."""

import datetime
import time

from jengine.server import messages
from jengine.server.messages import parse
from jengine.server.paths import SAMPLER, SCHEME, TRAINING
from jengine.server.records import Run, Saved
from jengine.server.refusal import Refusal
from jengine.server.routes_training import Reply, lora_fields
from jengine.server.service import Service

_FEWEST_OPEN_SAMPLES = 512


async def client_config(service: Service, body: bytes) -> Reply:
    # Each open request holds a socket, and a client's system often allows 1,024.
    most_open = max(_FEWEST_OPEN_SAMPLES, 2 * service.batch_size)
    return {"parallel_fwdbwd_chunks": False, "sample_max_concurrent_requests": most_open}


async def dynamic_config(service: Service, body: bytes) -> Reply:
    return {"sample_cancel_enabled": True}


async def health(service: Service, body: bytes) -> Reply:
    return {"status": "ok"}


async def telemetry(service: Service, body: bytes) -> Reply:
    """It is dropped."""
    return {"status": "accepted"}


async def capabilities(service: Service, body: bytes) -> Reply:
    served = service.served
    model = {"model_name": served.names[0], "max_context_length": served.context_length}
    return {"supported_models": [model | {"trainable": True, "sampleable": service.batch_size > 0}]}


async def create_session(service: Service, body: bytes) -> Reply:
    return {"session_id": service.create_session(parse(messages.CreateSession, body).user_metadata or {})}


async def heartbeat(service: Service, body: bytes) -> Reply:
    service.hear(parse(messages.OfSession, body).session_id)
    return {}


async def finish_session(service: Service, body: bytes, session_id: str) -> Reply:
    service.finish_session(session_id)
    return {}


async def get_session(service: Service, body: bytes, session_id: str) -> Reply:
    records = service.records
    if (session := records.session(session_id)) is None:
        raise Refusal(f"there is no session {session_id!r:.200}", 404)
    runs, samplers = records.runs_of(session_id), records.samplers_of(session_id)
    return {"training_run_ids": runs, "sampler_ids": samplers, "user_metadata": session.metadata}


async def list_sessions(service: Service, page: messages.Page) -> Reply:
    return {"sessions": service.records.sessions(page.limit, page.offset)}


async def get_run(service: Service, body: bytes, run_id: str) -> Reply:
    return _run_fields(service, _run(service, run_id))


async def list_runs(service: Service, page: messages.Page) -> Reply:
    runs = [_run_fields(service, run) for run in service.records.runs(page.limit, page.offset)]
    return {"training_runs": runs, "cursor": page.model_dump() | {"total_count": service.records.count_runs()}}


async def checkpoints_of_run(service: Service, body: bytes, run_id: str) -> Reply:
    return {"checkpoints": list(map(_checkpoint_fields, service.records.checkpoints(_run(service, run_id).id)))}


async def list_checkpoints(service: Service, page: messages.Page) -> Reply:
    every = service.records.checkpoints()
    shown = list(map(_checkpoint_fields, every[page.offset : page.offset + page.limit]))
    return {"checkpoints": shown, "cursor": page.model_dump() | {"total_count": len(every)}}


async def weights_info(service: Service, body: bytes) -> Reply:
    _, run = service.checkpoints.find(parse(messages.OfPath, body).tinker_path)
    targets = {"train_attn": run.kind.attention, "train_mlp": run.kind.mlp, "train_unembed": run.kind.head}
    return {"base_model": run.base_model, **lora_fields(run.kind), **targets}


async def delete_checkpoint(service: Service, body: bytes, run_id: str, type_: str, name: str) -> Reply:
    saved, _ = service.checkpoints.find(f"{SCHEME}{run_id}/{type_}/{name}")
    await service.checkpoints.delete(saved.path)
    return {}


async def set_ttl(service: Service, body: bytes, run_id: str, type_: str, name: str) -> Reply:
    saved, _ = service.checkpoints.find(f"{SCHEME}{run_id}/{type_}/{name}")
    seconds = parse(messages.SetTtl, body).ttl_seconds
    service.records.commit_checkpoint(saved._replace(expires=seconds and time.time() + seconds))
    return {}


def _run(service: Service, run_id: str) -> Run:
    if (run := service.records.run(run_id)) is None:
        raise Refusal(f"there is no training run {run_id!r:.200}", 404)
    return run


def _run_fields(service: Service, run: Run) -> Reply:
    saved = service.records.checkpoints(run.id)
    newest = {x.path.type: _checkpoint_fields(x) for x in reversed(saved)}
    return {
        "training_run_id": run.id,
        "base_model": run.base_model,
        "model_owner": "local",
        "last_request_time": _date(max([run.time, *(x.time for x in saved)])),
        "last_checkpoint": newest.get(TRAINING),
        "last_sampler_checkpoint": newest.get(SAMPLER),
        "user_metadata": run.metadata,
        **lora_fields(run.kind),
    }


def _checkpoint_fields(saved: Saved) -> Reply:
    return {
        "checkpoint_id": f"{saved.path.type}/{saved.path.name}",
        "checkpoint_type": "training" if saved.path.type == TRAINING else "sampler",
        "time": _date(saved.time),
        "tinker_path": str(saved.path),
        "size_bytes": saved.size,
        "user_metadata": saved.metadata,
        "expires_at": saved.expires and _date(saved.expires),
    }


def _date(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()
