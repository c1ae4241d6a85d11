"""During a deploy, workers of this release and of the last one share ministack's DynamoDB."""

import json
import os
import shlex
import subprocess
from pathlib import Path

from deploying import last_release
from harness import WORKER, building, most_at_once, run, wait_until
from ministack_stack import Ministack, assert_rate
from template import ROOT

TIMED = 'began=$(date +%s.%N); sleep 0.7; echo "[$began, $(date +%s.%N), \\"$RELEASE\\"]"'


def build_last_release(folder: Path) -> Path:
    """Under another name and version, so that it shares the tests' dependencies and replaces nothing of theirs."""
    source, target = last_release(folder), os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))
    manifest = (source / "Cargo.toml").read_text().replace('version = "0.1.0"', 'version = "0.0.0"', 1)
    renamed = '[[bin]]\nname = "released"\npath = "src/main.rs"'
    manifest = manifest.replace('[[bin]]\nname = "sfn-activity-worker"', renamed)
    (source / "Cargo.toml").write_text(manifest.replace('name = "bare-loop"', 'name = "released-loop"'))
    # An example brings in the development dependencies, and with them the features that the tests are built with.
    build = "cargo build --offline --bin released --example released-loop"
    # Optimising it would take minutes, and this test needs no speed.
    build += " --config profile.dev.package.sfn-activity-worker.opt-level=0"
    with building():
        run(build, {**os.environ, "CARGO_TARGET_DIR": target}, source)
    return Path(target, "debug/released")


def test_the_two_releases_take_turns_within_one_limit_and_follow_each_others_commands(
    ministack: Ministack, tmp_path: Path
) -> None:
    releases = {"old": build_last_release(tmp_path), "new": WORKER}
    template = ministack.deploy(PollEveryTick="true", Concurrency="9", Command=shlex.join(["sh", "-c", TIMED]))
    settings = {**ministack.environment, **template.environment(), "WORKER_POLL_SECONDS": "1", "WORKER_ECHO": ""}
    run([releases["new"], "limit", "--concurrency", "3"], settings)
    run([releases["old"], "limit", "--tasks-per-second", "5"], settings)
    executions = [ministack.start(template.ids["SampleMachine"], {}) for _ in range(120)]

    def holder() -> str:
        status = json.loads(run([WORKER, "status", "--json"], settings))["activities"][0]
        return (status["holder"] or {}).get("name", "")

    invocations = []
    # With a timeout of 106 s, one may poll for 6. Each begins as a standby.
    for release, timeout in [("new", 106), ("old", 112), ("new", 112), ("old", 300)]:
        command = [releases[release], "invoke", ROOT / "events/schedule.json", "--timeout", str(timeout)]
        invocations.append(subprocess.Popen(command, env={**settings, "RELEASE": release}, stdout=subprocess.PIPE))
        wait_until(lambda: f"-{invocations[-1].pid}#" in holder())
    summaries = [json.loads(invocation.communicate(timeout=200)[0]) for invocation in invocations]

    assert all(summary["succeeded"] > 0 for summary in summaries), summaries
    results = [ministack.result(execution) for execution in executions]
    assert {release for *_, release in results} == {"old", "new"}
    assert most_at_once([(began, ended) for began, ended, _ in results]) == 3
    assert_rate([began for began, *_ in results])
    for pausing, invoked in [("old", "new"), ("new", "old")]:
        run([releases[pausing], "pause"], settings)
        assert '"stopped":"paused"' in run([releases[invoked], "invoke", ROOT / "events/schedule.json"], settings)
        assert "ended the pause" in run([releases[invoked], "resume"], settings)
