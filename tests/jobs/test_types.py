"""What mypy and pyright make of job objects."""

import json
import re
import subprocess
import sys
from itertools import product

import pytest

OPENING = """
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, assert_type

from babelqueue import BabelQueue, Router

@dataclass
class Order: ...
@dataclass
class Receipt: ...

app, router = BabelQueue(), Router()
"""

# A checker must report each line that is marked as wrong, and no other.
CASE = """
@{registry}.job("urn:test:{job}", track=True)
{kind} {job}(order: Order{more}) -> Receipt:
    return Receipt()

async def use_{job}(orders: AsyncIterator[Order], receipts: AsyncIterator[Receipt]) -> None:
    assert_type({wait}{job}(Order(){arguments}), Receipt)
    assert_type({job}.enqueue(Order(), delay=5).result(), Receipt)
    assert_type({job}.enqueue_many([Order()])[0].result(timeout=1), Receipt)
    assert_type(await (await {job}.aenqueue(Order())).aresult(), Receipt)
    assert_type((await {job}.aenqueue_many([Order()]))[0].result(), Receipt)
    assert_type((await {job}.aenqueue_many(orders))[0].result(), Receipt)
    assert_type({job}.handle("id").result(), Receipt)
    {wait}{job}(Receipt(){arguments})  # wrong
    {job}.enqueue(Receipt())  # wrong
    {job}.enqueue({{}})  # wrong
    {job}.enqueue(Order(), delay="soon")  # wrong
    {job}.enqueue_many([Receipt()])  # wrong
    {job}.enqueue_many(Order())  # wrong
    await {job}.aenqueue(Receipt())  # wrong
    await {job}.aenqueue_many([Receipt()])  # wrong
    await {job}.aenqueue_many(receipts)  # wrong
    assert_type({job}.enqueue(Order()).result(), Order)  # wrong
"""

PROGRAM = OPENING + "".join(
    CASE.format(
        job=f"job_{number}",
        registry=registry,
        kind="async def" if is_async else "def",
        wait="await " * is_async,
        more=", meta: dict[str, Any]" * has_meta,
        arguments=", {}" * has_meta,
    )
    for number, (registry, is_async, has_meta) in enumerate(
        product(["app", "router"], [False, True], [False, True])
    )
)

# Without the libraries that only the package's insides import, which take most of the time.
MYPY = "[mypy]\nstrict = true\n" + "".join(
    f"[mypy-{library}.*]\nfollow_imports = skip\nfollow_imports_for_stubs = true\n"
    for library in ("psycopg", "sqlalchemy", "django", "asgiref", "pydantic", "opentelemetry")
)


@pytest.mark.parametrize(
    "command",
    [["mypy"], ["basedpyright", "--pythonpath", sys.executable]],
    ids=["mypy", "pyright"],
)
def test_a_checker_rejects_wrong_payloads_and_knows_the_result(command, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(MYPY)
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"typeCheckingMode": "strict"}))
    checked = subprocess.run(
        [sys.executable, "-m", *command, "program.py"], cwd=tmp_path, capture_output=True, text=True
    )
    reported = {int(n) for n in re.findall(r"program\.py:(\d+)\S* (?:- )?error", checked.stdout)}
    wrong = {n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert reported == wrong, checked.stdout + checked.stderr
