"""Adds up each customer's orders, and reports its progress."""

import asyncio
from dataclasses import dataclass

from sqlalchemy import func, select

from babelqueue import Router, current_job
from shop.database import Order, Sessions

router = Router()


@dataclass
class ReportRequest:
    seconds_per_customer: float = 0.0
    """Stands in for slow work, so that there is time to watch or cancel it."""


@dataclass
class Report:
    cents_by_customer: dict[str, int]


@router.job("urn:shop:reports:sales", track=True)
async def sales_report(request: ReportRequest) -> Report:
    job = current_job()
    sessions: Sessions = job.resources
    async with sessions() as session:
        query = select(Order.customer, func.sum(Order.cents)).group_by(Order.customer)
        totals = (await session.execute(query)).all()
    report = Report({})
    for done, (customer, cents) in enumerate(totals):
        job.progress(done, len(totals), "adding up")
        await asyncio.sleep(request.seconds_per_customer)
        report.cents_by_customer[customer] = cents
    job.progress(len(totals), len(totals))
    return report
