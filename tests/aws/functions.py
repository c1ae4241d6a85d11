"""Trials of Lambda, and of the prices. Each is named as docs/aws.md names it."""

import json
import time

from account import Account, Finding, error_of, holds_if

# A service's code, a usage type in us-east-1, and what docs/reference/cost.md takes it to cost.
PRICES = [
    ("AWSLambda", "Lambda-GB-Second", 0.0000166667),
    ("AWSLambda", "Lambda-GB-Second-ARM", 0.0000133334),
    ("AmazonDynamoDB", "ReadRequestUnits", 0.000000125),
    ("AmazonDynamoDB", "WriteRequestUnits", 0.000000625),
]


def init_cpu(account: Account) -> Finding:
    seconds = account.answer("work")
    speed_up = seconds["invocation"] / seconds["init"]
    return holds_if(speed_up > 2, f"the init phase is {speed_up:.1f} times as fast")


def reply_length(account: Account) -> Finding:
    length = account.invoke("nothing")["ResponseMetadata"]["HTTPHeaders"].get("content-length")
    return holds_if(length is not None, f"Content-Length {length}")


def error_names(account: Account) -> Finding:
    answers = [account.answer(do) for do in ["answer much", "sleep"]]
    names = [answer.get("errorType") if isinstance(answer, dict) else "no error" for answer in answers]
    return holds_if(names == ["Function.ResponseSizeTooLarge", "Sandbox.Timedout"], ", ".join(map(str, names)))


def no_payload(account: Account) -> Finding:
    execution = account.start("NoPayloadMachine", {"of the state": 1})
    account.wait_for_end(execution)
    output = account.sfn.describe_execution(executionArn=execution).get("output", "null")
    return holds_if(json.loads(output) == {"got": {}}, output)


def process_memory(account: Account) -> Finding:
    answer = account.answer("read memory")
    return Finding("seen", "PSS can be read" if answer is True else f"no PSS: {answer}")


def clocks(account: Account) -> Finding:
    account.answer("nothing")
    before, theirs, after = time.time(), account.answer("nothing"), time.time()
    apart = max(before - theirs, theirs - after, 0)
    return holds_if(apart < 2, f"the function's clock is at least {apart:.2f} s from this computer's")


def bare_log_line(account: Account) -> Finding:
    account.invoke("log")
    if not account.wait_for(lambda: account.logged("marked line")):
        return Finding("not tried", "nothing reached the log")
    is_dropped = not account.logged("bare line")
    return holds_if(is_dropped, "dropped at the level WARN" if is_dropped else "kept at the level WARN")


def scheduler_event(account: Account) -> Finding:
    lines = account.wait_for(lambda: account.logged("scheduled with a"))
    if not lines:
        return Finding("not tried", "no scheduled invocation reached the log")
    is_text = "scheduled with a str" in lines[0]
    return holds_if(is_text, "detail is a string" if is_text else "detail is no string")


def unavailable_function(account: Account) -> Finding:
    """It disables the stack's key, so it comes last."""
    account.client("kms").disable_key(KeyId=account.ids["Key"])
    # A sandbox that is warm has decrypted its variables already.
    account.functions.update_function_configuration(FunctionName=account.ids["Function"], MemorySize=129)
    if not account.wait_for(lambda: error_of(lambda: account.invoke("nothing")) != "success"):
        return Finding("not tried", "the function still runs without its key")
    runs = len(account.logged("marked line"))
    call = error_of(lambda: account.invoke("log"))
    dry_run = error_of(lambda: account.invoke("log", InvocationType="DryRun"))
    time.sleep(min(account.patience, 20))
    has_run = len(account.logged("marked line")) > runs
    ran = "runs" if has_run else "does not run"
    return holds_if(not has_run, f"a call gets {call} and {ran}; DryRun gets {dry_run}")


def prices(account: Account) -> Finding:
    pricing = account.client("pricing", region_name="us-east-1")
    differing = []
    for service, usage, dollars in PRICES:
        terms = {"usagetype": usage, "regionCode": "us-east-1"}
        filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in terms.items()]
        products = map(json.loads, pricing.get_products(ServiceCode=service, Filters=filters)["PriceList"])
        offers = [offer for product in products for offer in product["terms"]["OnDemand"].values()]
        tiers = [float(tier["pricePerUnit"]["USD"]) for offer in offers for tier in offer["priceDimensions"].values()]
        if not tiers or abs(max(tiers) / dollars - 1) > 0.01:
            differing.append(f"{usage} costs {max(tiers, default='an unknown amount')}")
    return holds_if(not differing, "; ".join(differing) or "as listed")


def runtime_clients(_account: Account) -> Finding:
    return Finding("not tried", "it is no matter of the account, and tests/e2e/run tries it")
