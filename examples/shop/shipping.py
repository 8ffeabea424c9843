"""Ships each order once it is paid."""

import uuid
from dataclasses import dataclass

from babelqueue import RateLimit, Router, Snooze, current_job
from shop.database import Order, Sessions

router = Router()


@dataclass
class Shipment:
    reference: str


@router.job("urn:shop:orders:ship", track=True, limits=[RateLimit("10/s")])
async def ship(shipment: Shipment) -> str:
    """The limit is the carrier's, and holds across all workers."""
    sessions: Sessions = current_job().resources
    async with sessions.begin() as session:
        order = await session.get_one(Order, shipment.reference)
        if not order.is_paid:
            raise Snooze(1, "the order is not paid yet")
        # A job may run twice, so an order that has a parcel keeps it.
        order.parcel = order.parcel or await book_parcel()
        return order.parcel


async def book_parcel() -> str:
    """Stands in for a call to the carrier."""
    return uuid.uuid4().hex[:10]
