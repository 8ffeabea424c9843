"""Counts the requests that AWS would bill for."""

from unittest.mock import patch

from botocore.httpsession import URLLib3Session

from benchmarks.scenarios.workload import Workload


def requests(work: Workload) -> None:
    send = URLLib3Session.send
    for step, action in ("publish", work.fill), ("consume", work.drain):
        with patch.object(URLLib3Session, "send", autospec=True, side_effect=send) as counted:
            action()
        work.figures[step] = len(counted.call_args_list) / work.count
