"""examples/jobs: a limit of 3 on a machine that takes longer than the worker's timeout."""

import json
from pathlib import Path

from deploying import unzipped_template, without_rust
from harness import WORKER, most_at_once, process, run, wait_until
from ministack_stack import ACTIONS, JOB_ACTIONS, Ministack
from template import ROOT

EXAMPLE = ROOT / "examples/jobs"


def test_restores_keep_to_3_and_get_their_own_results_though_a_worker_is_killed(
    ministack: Ministack, tmp_path: Path
) -> None:
    restore = ministack.create_machine((EXAMPLE / "restore.asl.json").read_text())
    run([EXAMPLE / "deploy", restore], without_rust(ministack.shell), unzipped_template(tmp_path))
    outputs = ministack.outputs("restores")
    worker, machine = outputs["FunctionName"], outputs["SampleMachineArn"]
    assert "no problem" in ministack.operate("check", "--worker", worker)
    longer_than_timeout = ministack.functions.get_function_configuration(FunctionName=worker)["Timeout"] + 5

    def status() -> dict:
        return json.loads(ministack.operate("status", "--json", "--worker", worker))["activities"][0]

    def jobs() -> list[dict]:
        listed = ministack.client.list_executions(stateMachineArn=restore)["executions"]
        return [ministack.describe(it["executionArn"]) for it in listed]

    # This worker holds the lease and starts the first jobs. It is killed while they run, and the function goes on.
    settings = {**ministack.environment, **ministack.settings(worker)}
    with process([WORKER, "run"], tmp_path / "killed.log", settings):
        wait_until(lambda: status()["holder"])
        good = [ministack.start(machine, {"snapshot": str(n), "seconds": longer_than_timeout}) for n in range(2)]
        stopped = ministack.start(machine, {"snapshot": "unwanted", "seconds": 3_000})
        wait_until(lambda: len(jobs()) == len(status()["jobs"]) == 3)
        good += [ministack.start(machine, {"snapshot": str(n), "seconds": 2}) for n in range(2, 12)]
        bad = ministack.start(machine, {"snapshot": "missing", "seconds": 1})
    stored = ministack.connect("dynamodb").scan(TableName=outputs["TableName"])["Items"]
    tokens = [item["token"]["S"] for item in stored if "token" in item]
    shown = json.dumps(status()) + (tmp_path / "killed.log").read_text()
    assert (len(tokens), any(token in shown for token in tokens)) == (3, False)
    ministack.client.stop_execution(executionArn=stopped)

    # Nothing but the stack's own rules invokes the worker from here on.
    wait_until(lambda: not any(map(ministack.is_running, [*good, bad])), 480)
    assert [ministack.result(execution) for execution in good] == [{"restored": str(n)} for n in range(12)]
    assert ministack.result(bad) == ("NoSuchSnapshot", "there is no such snapshot")
    assert sorted(job["status"] for job in jobs()) == ["ABORTED", "FAILED", *["SUCCEEDED"] * 12]
    assert most_at_once([(job["startDate"].timestamp(), job["stopDate"].timestamp()) for job in jobs()]) == 3
    wait_until(lambda: status()["jobs"] == [], 120)
    for_watching = {"states:ListExecutions", "states:DescribeStateMachineForExecution"}
    granted = {action for action in ACTIONS - for_watching if not action.startswith(("s3:", "lambda:"))}
    ministack.assert_granted(worker, granted | JOB_ACTIONS, JOB_ACTIONS)
