#!/usr/bin/env python3
"""Tries each fact of docs/aws.md that AWS doesn't document, on a throwaway stack in your account. It needs boto3."""

import argparse
import secrets
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import functions
import step_functions as sfn
from account import Account, Finding

Trial = Callable[[Account], Finding]

# The lanes run side by side, and each one's trials in turn, since they share an activity or the function.
LANES: list[list[Trial]] = [
    [sfn.hang_up, sfn.event_delay, sfn.job_is_visible, sfn.stop_after_end, sfn.billed_transitions],
    [sfn.empty_poll, sfn.aborted_branch],
    [sfn.event_link, sfn.cause_length, sfn.refusal_has_no_effect, sfn.closed_task, sfn.task_order, sfn.retry_delay],
    [sfn.marker_timeout, functions.prices, functions.runtime_clients],
    [functions.init_cpu, functions.reply_length, functions.error_names, functions.process_memory, functions.clocks],
    [functions.bare_log_line, functions.scheduler_event, functions.no_payload],
]
# These run alone. By then a new role can be assumed.
LAST: list[Trial] = [sfn.redrive, sfn.scoped_role, sfn.machines_key, sfn.late_signature, functions.unavailable_function]

NOTICE = """This creates the stack {stack} in account {account}, region {region}:
  4 activities and 8 state machines, a Lambda function with its log group and a schedule,
  a KMS key, an SQS queue, an EventBridge rule and 2 IAM roles.
It takes about ten minutes and costs under $0.05, and then the stack is deleted. AWS keeps a deleted key
for 7 days, at no charge. You need permission for those services, and for pricing:GetProducts."""


def try_in_turn(account: Account, trials: list[Trial]) -> dict[str, Finding]:
    findings = {}
    for trial in trials:
        try:
            findings[trial.__name__] = trial(account)
        except Exception as error:
            findings[trial.__name__] = Finding("error", f"{type(error).__name__}: {error}")
    return findings


def try_all(account: Account) -> dict[str, Finding]:
    findings: dict[str, Finding] = {}
    with ThreadPoolExecutor(len(LANES)) as threads:
        for of_lane in threads.map(lambda lane: try_in_turn(account, lane), LANES):
            findings |= of_lane
    return findings | try_in_turn(account, LAST)


def print_table(findings: dict[str, Finding]) -> None:
    print("\n| Trial | Result | What was seen |\n| --- | --- | --- |")
    for name, finding in sorted(findings.items()):
        print(f"| {name} | {finding.verdict} | {' '.join(finding.seen.replace('|', '/').split())[:200]} |")


def is_agreed() -> bool:
    try:
        return input("Go on? [y/N] ").strip().lower() in ["y", "yes"]
    except EOFError:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--yes", action="store_true", help="don't ask first")
    parser.add_argument("--patience", type=float, default=240, metavar="SECONDS", help="for a metric or a log line")
    options = parser.parse_args()
    try:
        account = Account(f"sfn-activity-worker-trial-{secrets.token_hex(3)}", options.patience)
        number = account.client("sts").get_caller_identity()["Account"]
    except Exception as error:
        raise SystemExit(f"{error} Set AWS_PROFILE and AWS_DEFAULT_REGION to the account to try.") from error
    print(NOTICE.format(stack=account.stack, account=number, region=account.session.region_name))
    if not (options.yes or is_agreed()):
        print("Nothing was created.")
        return 1
    try:
        account.create_stack()
        findings = try_all(account)
        print_table(findings)
    finally:
        print(f"\nDeleting {account.stack}.", flush=True)
        account.delete_stack()
    return int(any(finding.verdict in ["differs", "error"] for finding in findings.values()))


if __name__ == "__main__":
    sys.exit(main())
