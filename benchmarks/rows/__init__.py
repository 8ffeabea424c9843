"""Every row, under the heading that it has in docs/evidence/benchmarks.md."""

from benchmarks.rows import (
    cli,
    dashboard,
    features,
    jobs,
    kafka,
    last_release,
    postgres,
    rabbitmq,
    redis,
    special_cases,
    sqlite,
    sqs,
    start_up,
)

AREAS = {
    "Redis": redis.ROWS,
    "SQLite and memory": sqlite.ROWS,
    "PostgreSQL": postgres.ROWS,
    "Tracking, schedules, limits, debouncing and batches": jobs.ROWS,
    "Other inputs and paths": special_cases.ROWS,
    "RabbitMQ": rabbitmq.ROWS,
    "Kafka": kafka.ROWS,
    "SQS": sqs.ROWS,
    "Beside our release 0.1.0": last_release.ROWS,
    "What each feature costs": features.ROWS,
    "The dashboard, with a million waiting and a million dead": dashboard.ROWS,
    "Start-up and the command line": start_up.ROWS + cli.ROWS,
}
