"""During a deploy, workers of this release share ministack's DynamoDB with one of release f683321."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from boto3.dynamodb.types import TypeDeserializer, TypeSerializer
from harness import WORKER, most_at_once, wait_until
from ministack_stack import Ministack
from template import ROOT

TIMED = """sh -c 'began=$(date +%s.%N); sleep 1.5; echo "[$began, $(date +%s.%N), \\"new\\"]"' """
STORED = json.loads((ROOT / "tests/stored/f683321/lease-hand-over.json").read_text())
LIMIT = 3


def now() -> int:
    return int(time.time() * 1000)


class EarlierRelease:
    """Takes and frees the lease as release f683321 does.

    It never renews, and goes by `expires` alone. A write sets every attribute that it knows and leaves the
    others, and it keeps only the fields of a claim that it knows.
    """

    def __init__(self, ministack: Ministack, activity: str) -> None:
        self.ministack, self.activity, self.table = ministack, activity, ministack.connect("dynamodb")
        self.key = {"TableName": "limits", "Key": {"id": {"S": activity}}}

    def read(self) -> dict[str, Any]:
        stored = self.table.get_item(**self.key, ConsistentRead=True)["Item"]
        item = {name: TypeDeserializer().deserialize(value) for name, value in stored.items()}
        return {name: item[name] for name in STORED.keys() - {"id", "wake_ups"}}

    def write(self, item: dict[str, Any]) -> bool:
        def known(claim: dict[str, Any] | None) -> dict[str, Any] | None:
            return claim and {name: claim[name] for name in claim.keys() & {"owner", "expires", "last_poll", "slots"}}

        claims = {name: known(item[name]) for name in ["holder", "standby"]}
        new = item | claims | {"finishing": list(map(known, item["finishing"])), "revision": item["revision"] + 1}
        values = {f":{name}": value for name, value in new.items()} | {":expected": item["revision"]}
        try:
            self.table.update_item(
                **self.key,
                UpdateExpression="SET " + ", ".join(f"#{name} = :{name}" for name in new),
                ConditionExpression="#revision = :expected",
                ExpressionAttributeNames={f"#{name}": name for name in new},
                ExpressionAttributeValues={name: TypeSerializer().serialize(value) for name, value in values.items()},
            )
        except self.table.exceptions.ConditionalCheckFailedException:
            return False
        return True

    def change(self, **attributes: Any) -> None:
        wait_until(lambda: self.write(self.read() | attributes))

    def try_to_take(self, claim: dict[str, Any]) -> bool:
        item = self.read()
        is_free = item["holder"] is None or item["holder"]["expires"] <= now()
        return is_free and self.write(item | {"holder": claim, "standby": None})

    def free_slots(self) -> int:
        return LIMIT - sum(int(claim["slots"]) for claim in self.read()["finishing"] if claim["expires"] > now())

    def run_task(self, token: str) -> None:
        began = time.time()
        time.sleep(4)
        self.ministack.client.send_task_success(taskToken=token, output=json.dumps([began, time.time(), "old"]))

    def take_a_turn(self, start_successor: Any) -> None:
        """Fills every slot that is free, and hands the lease over while those tasks still run."""
        claim = {"owner": "f683321#1", "expires": now() + 302_000}
        wait_until(lambda: self.try_to_take(claim | {"last_poll": now() + 1_000}), 120)
        start_successor()
        with ThreadPoolExecutor() as threads:
            running = []
            while len(running) < LIMIT:
                wait_until(lambda: self.free_slots() > len(running))
                token = self.ministack.client.get_activity_task(activityArn=self.activity)["taskToken"]
                running.append(threads.submit(self.run_task, token))
            self.change(holder=None, finishing=[claim | {"slots": LIMIT}])
            for task in running:
                task.result()

        def without_own_claim() -> bool:
            item = self.read()
            return self.write(item | {"finishing": [it for it in item["finishing"] if it["owner"] != claim["owner"]]})

        wait_until(without_own_claim)


def test_new_workers_take_turns_with_a_holder_of_release_f683321_and_keep_a_limit_of_3(ministack: Ministack) -> None:
    ministack.create_table("limits")
    template = ministack.deploy(PollEveryTick="true", Concurrency=str(LIMIT), Command=TIMED)
    settings = {**ministack.environment, **template.environment(), "WORKER_TABLE": "limits", "WORKER_POLL_SECONDS": "1"}
    executions = [ministack.start(template.ids["SampleMachine"], {}) for _ in range(60)]
    old = EarlierRelease(ministack, template.ids["Activity"])
    invocations: list[subprocess.Popen[bytes]] = []

    def invoke(timeout: int = 109) -> None:
        """With a timeout of 109 s, it may poll for 9."""
        command = [WORKER, "invoke", ROOT / "events/schedule.json", "--timeout", str(timeout)]
        invocations.append(subprocess.Popen(command, env=settings, stdout=subprocess.PIPE))

    invoke()
    wait_until(lambda: not ministack.is_running(executions[0]))
    old.take_a_turn(invoke)
    old.take_a_turn(lambda: invoke(300))
    summaries = [json.loads(invocation.communicate(timeout=200)[0]) for invocation in invocations]

    assert all(summary["succeeded"] > 0 for summary in summaries), summaries
    results = [ministack.result(execution) for execution in executions]
    assert [release for *_, release in results].count("old") == 2 * LIMIT
    assert most_at_once([(began, ended) for began, ended, _ in results]) == LIMIT
