"""The HTTP API: `uvicorn shop.web:api`."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from pydantic import BaseModel
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession

from babelqueue import JobCancelled, JobFailed
from shop.database import Order, open_database
from shop.jobs import app, request_id
from shop.reports import Report, ReportRequest, sales_report
from shop.shipping import Shipment, ship


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[dict[str, Any]]:
    with app:
        async with open_database() as sessions:
            yield {"sessions": sessions}


async def note_request_id(x_request_id: Annotated[str | None, Header()] = None) -> None:
    """Async, because FastAPI runs a plain dependency in a context of its own."""
    request_id.set(x_request_id or uuid.uuid4().hex)


async def open_session(request: Request) -> AsyncIterator[AsyncSession]:
    async with request.state.sessions() as session:
        yield session


Session = Annotated[AsyncSession, Depends(open_session)]

api = FastAPI(title="Shop", lifespan=lifespan, dependencies=[Depends(note_request_id)])


class NewOrder(BaseModel):
    reference: str
    customer: str
    cents: int


@api.post("/orders", status_code=201)
async def place_order(order: NewOrder, session: Session) -> dict[str, str]:
    """The order, its job and the job's status commit together, or not at all."""
    try:
        async with session.begin():
            session.add(Order(**order.model_dump()))
            shipping = await ship.aenqueue(Shipment(order.reference), connection=session)
    except IntegrityError:
        raise HTTPException(409, "an order has that reference already") from None
    return {"job": shipping.id}


@api.post("/orders/{reference}/payment", status_code=204)
async def pay(reference: str, session: Session) -> None:
    async with session.begin():
        if not (order := await session.get(Order, reference)):
            raise HTTPException(404, "there is no such order")
        order.is_paid = True


@api.post("/reports", status_code=202)
async def request_report(request: ReportRequest) -> dict[str, str]:
    return {"job": (await sales_report.aenqueue(request)).id}


@api.get("/reports/{job_id}")
async def report(job_id: str) -> Report:
    """Waits for it, without holding a thread or a connection."""
    handle = sales_report.handle(job_id)
    if (await handle.astatus()).state == "unknown":
        raise HTTPException(404, "there is no such report")
    try:
        return await handle.aresult(timeout=30)
    except TimeoutError:
        raise HTTPException(504, "the report is not ready; ask again") from None
    except (JobCancelled, JobFailed) as error:
        raise HTTPException(410, str(error)) from None


@api.get("/jobs/{job_id}")
async def job_status(job_id: str) -> Any:
    status = await app.job_handle(job_id).astatus()
    if status.state == "unknown":
        raise HTTPException(404, "there is no such job")
    return msgspec.to_builtins(status)


@api.delete("/jobs/{job_id}")
async def cancel_job(job_id: str) -> dict[str, bool]:
    await job_status(job_id)  # An unknown id gets a 404.
    return {"cancelled": await app.job_handle(job_id).acancel()}
