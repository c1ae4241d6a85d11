"""A handler that calls a vendor through a real client, and knows nothing of the worker."""

from typing import Any

import anthropic
import boto3
import httpx
import openai
import requests
from botocore.config import Config

MESSAGES: Any = [{"role": "user", "content": "hello"}]


def handler(event: dict[str, str], _context: object) -> str:
    url = event["url"]
    match event["client"]:
        case "openai":
            openai.OpenAI(base_url=url, api_key="none", max_retries=0).chat.completions.create(
                model="m", messages=MESSAGES
            )
        case "anthropic":
            anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages.create(
                model="m", max_tokens=1, messages=MESSAGES
            )
        case "requests":
            requests.post(url, timeout=10).raise_for_status()
        case "httpx":
            httpx.post(url).raise_for_status()
        case "boto3":
            config = Config(retries={"total_max_attempts": 1})
            boto3.client("dynamodb", "us-east-1", endpoint_url=url, config=config).list_tables()
    return "done"
